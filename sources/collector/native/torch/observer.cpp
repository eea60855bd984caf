// Reports PyTorch's ops and annotations to the collector. Compiled against the job's own torch.
//
// It sets none of the profiler's flags, so torch.profiler works beside it.
#include <ATen/record_function.h>

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "../collector.h"
#include "describe.hpp"

namespace
{

// Handed over as pointers, so that a cached observer depends on no path to the collector.
decltype(&ks_begin) begin;
decltype(&ks_end) end;

// A backward op knows its forward thread only by torch's own small number for it.
constexpr uint64_t kThreads = 4096;
std::atomic<uint32_t> tid_of_torch_thread[kThreads];

void note_forward_thread(uint64_t torch_thread)
{
    static thread_local uint64_t noted;
    if (noted != torch_thread) {
        noted = torch_thread;
        tid_of_torch_thread[torch_thread % kThreads] = static_cast<uint32_t>(syscall(SYS_gettid));
    }
}

// Out of line, to keep the path of a plain op short.
[[gnu::noinline]] void begin_described(ks_span span, const at::RecordFunction &fn, bool shapes)
{
    std::string json;
    try {
        if (fn.scope() == at::RecordScope::BACKWARD_FUNCTION) {
            span.origin = tid_of_torch_thread[fn.forwardThreadId() % kThreads];
            describe::number(json, "Fwd thread id", static_cast<int64_t>(fn.forwardThreadId()));
        }
        if (at::kParamCommsCallName == span.name && describe::collective(json, fn)) {
            span.flags |= KS_COLLECTIVE;
        }
        if (shapes) {
            describe::shapes(json, fn);
        }
        span.json = json.empty() ? nullptr : json.append("}").c_str();
    } catch (const std::exception &) {
        // An exotic tensor costs the op its arguments, and the job nothing.
    }
    begin(&span);
}

template <bool shapes> std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &fn)
{
    ks_span span{reinterpret_cast<uintptr_t>(&fn), fn.name(), nullptr, fn.seqNr(), 0, KS_CPU_OP, 0};
    bool is_backward = fn.scope() == at::RecordScope::BACKWARD_FUNCTION;
    if (fn.scope() == at::RecordScope::USER_SCOPE) {
        span.kind = KS_ANNOTATION;
    } else if (span.sequence >= 0 && !is_backward) {
        note_forward_thread(fn.threadId());
    }
    if (fn.isAsync()) {
        span.flags = KS_DETACHED;
    }
    if (shapes || is_backward || span.name[0] == 'r' /* as in record_param_comms */) {
        begin_described(span, fn, shapes);
    } else {
        begin(&span);
    }
    return nullptr; // the RecordFunction's address is the key, which saves an allocation
}

void on_end(const at::RecordFunction &fn, at::ObserverContext *)
{
    end(reinterpret_cast<uintptr_t>(&fn));
}

// A disabled callback costs the job nothing; one that returns early still costs over 50 ns an op.
class Switch
{
  public:
    explicit Switch(at::RecordFunctionCallback callback) : callback_(std::move(callback)) {}

    void set(bool on)
    {
        if (on && !handle_) {
            handle_ = at::addGlobalCallback(callback_);
        } else if (on != on_) {
            on ? at::reenableCallback(handle_) : at::disableCallback(handle_);
        }
        on_ = on;
    }

  private:
    at::RecordFunctionCallback callback_;
    at::CallbackHandle handle_ = 0;
    bool on_ = false;
};

at::RecordFunctionCallback callback_for(bool annotations, bool shapes)
{
    std::unordered_set<at::RecordScope> scopes;
    for (size_t number = 0; number < static_cast<size_t>(at::RecordScope::NUM_SCOPES); number++) {
        auto scope = static_cast<at::RecordScope>(number);
        if ((scope == at::RecordScope::USER_SCOPE) == annotations) {
            scopes.insert(scope);
        }
    }
    auto start = shapes ? on_start<true> : on_start<false>;
    return at::RecordFunctionCallback(start, on_end).scopes(scopes).needsInputs(shapes);
}

void on_settings(uint32_t collect)
{
    static Switch ops(callback_for(false, false)), ops_with_shapes(callback_for(false, true)),
        annotations(callback_for(true, false));
    // One goes on before the other goes off, so that no op is missed.
    Switch &wanted = collect & KS_SHAPES ? ops_with_shapes : ops;
    wanted.set(collect & KS_BIT(KS_CPU_OP));
    (&wanted == &ops ? ops_with_shapes : ops).set(false);
    annotations.set(collect & KS_BIT(KS_ANNOTATION));
}

} // namespace

extern "C" KS_EXPORT void ks_observe_torch(decltype(&ks_begin) begin_span,
                                           decltype(&ks_end) end_span,
                                           decltype(&ks_watch_settings) watch)
{
    begin = begin_span;
    end = end_span;
    watch(on_settings);
}
