// Gloo's ranges have no metadata. Python tells us the group that each thread works for.
#pragma once

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "describe.hpp"

namespace gloo_ranges
{

class Threads
{
  public:
    // `json` is an object without its closing brace. With none, the thread is forgotten.
    void tell(uint32_t tid, const char *json)
    {
        std::lock_guard<std::mutex> held(lock_);
        if (json) {
            described_[tid] = json;
        } else {
            described_.erase(tid);
        }
    }

    // Whether no range has had this name and description before.
    bool is_new(const char *name, const std::string &json)
    {
        std::lock_guard<std::mutex> held(lock_);
        size_t hash = std::hash<std::string>()(json + name);
        return seen_.size() < kMostSeen && seen_.insert(hash).second;
    }

    // Empty if this thread's group is not known.
    std::string describe(uint32_t tid, const at::RecordFunction &range)
    {
        std::lock_guard<std::mutex> held(lock_);
        auto found = described_.find(tid);
        if (found == described_.end()) {
            return "";
        }
        std::string json = found->second;
        sizes(json, range);
        return json + "}";
    }

  private:
    static void sizes(std::string &json, const at::RecordFunction &range)
    {
        int64_t bytes = 0, elements = 0;
        for (const c10::IValue &input : range.inputs()) {
            if (input.isTensor() && input.toTensor().defined()) {
                bytes += input.toTensor().numel() * input.toTensor().element_size();
                elements += input.toTensor().numel();
            }
        }
        describe::number(json, "bytes", bytes);
        describe::number(json, "In msg nelems", elements);
    }

    static constexpr size_t kMostSeen = 4096;
    std::mutex lock_;
    std::unordered_set<size_t> seen_;
    std::unordered_map<uint32_t, std::string> described_;
};

// Never destroyed, since gloo's threads can outlive the exit handlers.
inline Threads &threads = *new Threads;

} // namespace gloo_ranges
