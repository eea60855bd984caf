// Reports PyTorch's ops and annotations to the collector. Compiled against the job's own torch.
//
// It sets none of the profiler's flags, so torch.profiler works beside it.
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "../collector.h"
#include "allocator.hpp"
#include "collectives.hpp"
#include "describe.hpp"
#include "gloo.hpp"

namespace
{

// Handed over as pointers, so that a cached observer depends on no path to the collector.
decltype(&ks_begin) begin;
decltype(&ks_end) end;
decltype(&ks_watch_thread) watch_thread;
decltype(&ks_ship_soon) ship_soon;
std::atomic<bool> is_sampled;

// While an op runs, its thread has autograd switched off. So has inference mode, which is told by
// its other switch; an op that hangs there is not seen.
int is_in_op(const void *state)
{
    auto keys = *static_cast<const c10::impl::PODLocalDispatchKeySet *>(state);
    return keys.excluded().has_any(c10::autograd_dispatch_keyset) &&
           keys.included().has(c10::DispatchKey::ADInplaceOrView);
}

// A backward op knows its forward thread only by torch's own small number for it.
constexpr uint64_t kThreads = 4096;
std::atomic<uint32_t> tid_of_torch_thread[kThreads];

void note_forward_thread(uint64_t torch_thread)
{
    static thread_local uint64_t noted;
    if (noted != torch_thread) {
        noted = torch_thread;
        tid_of_torch_thread[torch_thread % kThreads] = static_cast<uint32_t>(syscall(SYS_gettid));
        watch_thread(is_in_op, &c10::impl::raw_local_dispatch_key_set);
    }
}

using Context = std::unique_ptr<at::ObserverContext>;

// The RecordFunction's address names its span, which saves an allocation.
uintptr_t key_of(const at::RecordFunction &fn) { return reinterpret_cast<uintptr_t>(&fn); }

ks_span span_of(const at::RecordFunction &fn, uint8_t kind)
{
    uint8_t flags = fn.isAsync() ? KS_DETACHED : 0;
    return {key_of(fn), fn.name(), nullptr, fn.seqNr(), 0, kind, flags};
}

// Lives for as long as an observed record_param_comms is open on this thread.
struct OpenRecord : at::ObserverContext {
    static inline thread_local int count;
    OpenRecord() { count++; }
    ~OpenRecord() override { count--; }
};

// Out of line, to keep the path of a plain op short.
[[gnu::noinline]] Context begin_described(ks_span span, const at::RecordFunction &fn, bool shapes)
{
    std::string json;
    try {
        if (fn.scope() == at::RecordScope::BACKWARD_FUNCTION) {
            span.origin = tid_of_torch_thread[fn.forwardThreadId() % kThreads];
            describe::number(json, "Fwd thread id", static_cast<int64_t>(fn.forwardThreadId()));
        }
        if (at::kParamCommsCallName == span.name && collectives::describe_current(json)) {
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
    return span.flags & KS_COLLECTIVE ? std::make_unique<OpenRecord>() : nullptr;
}

template <bool shapes> Context on_op(const at::RecordFunction &fn)
{
    ks_span span = span_of(fn, KS_CPU_OP);
    bool is_backward = fn.scope() == at::RecordScope::BACKWARD_FUNCTION;
    if (span.sequence >= 0 && !is_backward) {
        note_forward_thread(fn.threadId());
    }
    if (shapes || is_backward || span.name[0] == 'r' /* as in record_param_comms */) {
        return begin_described(span, fn, shapes);
    }
    begin(&span);
    return nullptr;
}

void on_op_end(const at::RecordFunction &fn, at::ObserverContext *) { end(key_of(fn)); }

// Opens a record_param_comms of our own, whose kernels then get this metadata.
bool begin_record(uintptr_t key, std::string &json)
{
    const char *name = at::kParamCommsCallName.c_str();
    ks_span span{key, name, json.append("}").c_str(), -1, 0, KS_CPU_OP, KS_COLLECTIVE};
    return begin(&span);
}

// NCCL's kernels are launched inside an annotation, which lies inside the op that has their
// metadata. If that op was not observed, one is opened in its place, under the next even key.
bool begin_missed_record(const at::RecordFunction &fn)
{
    std::string json;
    return is_sampled && !std::strncmp(fn.name(), "nccl:", 5) && !OpenRecord::count &&
           collectives::describe_current(json) && begin_record(key_of(fn) + 2, json);
}

// While a thread coalesces, a callback of its own sees the records, also if ops are not observed.
thread_local struct Coalescing {
    int depth;
    at::CallbackHandle callback;
    collectives::Batch batch;
} coalescing;

Context on_op_while_coalescing(const at::RecordFunction &fn)
{
    if (coalescing.depth && at::kParamCommsCallName == fn.name()) {
        coalescing.batch.add_current();
    }
    return nullptr;
}

Context on_annotation(const at::RecordFunction &fn)
{
    bool has_record = begin_missed_record(fn);
    ks_span span = span_of(fn, KS_ANNOTATION);
    std::string json;
    if (!std::strncmp(span.name, "gloo:", 5)) {
        json = gloo_ranges::threads.describe(static_cast<uint32_t>(syscall(SYS_gettid)), fn);
        span.json = json.empty() ? nullptr : json.c_str();
    }
    begin(&span);
    // A wrong size makes a peer abort, and the launcher ends this rank before its next shipment.
    if (span.json && gloo_ranges::threads.is_new(span.name, json)) {
        ship_soon();
    }
    struct MissedRecord : at::ObserverContext {
    };
    return has_record ? std::make_unique<MissedRecord>() : nullptr;
}

void on_annotation_end(const at::RecordFunction &fn, at::ObserverContext *missed_record)
{
    end(key_of(fn));
    if (missed_record) {
        end(key_of(fn) + 2);
    }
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
    auto on_start = annotations ? on_annotation : shapes ? on_op<true> : on_op<false>;
    auto on_end = annotations ? on_annotation_end : on_op_end;
    return at::RecordFunctionCallback(on_start, on_end).scopes(scopes).needsInputs(shapes);
}

void on_settings(uint32_t collect)
{
    static Switch ops(callback_for(false, false)), ops_with_shapes(callback_for(false, true)),
        annotations(callback_for(true, false));
    // One goes on before the other goes off, so that no op is missed.
    Switch &wanted = collect & KS_SHAPES ? ops_with_shapes : ops;
    wanted.set(collect & KS_BIT(KS_CPU_OP));
    (&wanted == &ops ? ops_with_shapes : ops).set(false);
    is_sampled = collect & KS_SAMPLED;
    annotations.set(collect & (KS_BIT(KS_ANNOTATION) | KS_SAMPLED));
}

} // namespace

extern "C" KS_EXPORT void ks_observe_torch(decltype(&ks_begin) begin_span,
                                           decltype(&ks_end) end_span,
                                           decltype(&ks_watch_thread) watch_this_thread,
                                           decltype(&ks_watch_settings) watch,
                                           decltype(&ks_ship_soon) ship)
{
    begin = begin_span;
    end = end_span;
    watch_thread = watch_this_thread;
    ship_soon = ship;
    watch(on_settings);
}

extern "C" KS_EXPORT void ks_start_coalescing()
{
    if (!coalescing.depth++) {
        at::RecordFunctionCallback callback(on_op_while_coalescing);
        coalescing.callback = at::addThreadLocalCallback(callback.scopes({at::RecordScope::FUNCTION}));
    }
}

// Just before the batch is launched. Returns the key of a span for the caller to end, or 0.
extern "C" KS_EXPORT uintptr_t ks_end_coalescing()
{
    if (!coalescing.depth || --coalescing.depth) {
        return 0;
    }
    at::removeCallback(coalescing.callback);
    std::string json;
    auto key = reinterpret_cast<uintptr_t>(&coalescing);
    return coalescing.batch.take(json) && begin_record(key, json) ? key : 0;
}

extern "C" KS_EXPORT void ks_describe_gloo(uint32_t tid, const char *json)
{
    gloo_ranges::threads.tell(tid, json);
}

extern "C" KS_EXPORT int ks_read_allocator(ks_allocator *devices, int most)
{
    return allocator::read(devices, most);
}
