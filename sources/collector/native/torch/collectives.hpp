// A collective's metadata, under the names that Kineto gives it.
#pragma once

#include "describe.hpp"

// Older releases spell it differently from one to the next.
#if KS_TORCH_VERSION >= 204 && __has_include(<torch/csrc/distributed/c10d/ParamCommsUtils.hpp>)
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include <algorithm>
#include <vector>

namespace collectives
{

using Call = torch::ParamCommsDebugInfo;
using Calls = c10::ArrayRef<Call>;

// That of the record_param_comms which is open on this thread, observed or not.
inline const Call *current()
{
    auto *found = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PARAM_COMMS_INFO);
    return dynamic_cast<const Call *>(found);
}

// Kineto writes these lists as strings, and tools such as HTA expect that.
inline void list_as_text(std::string &json, const char *name, c10::IntArrayRef values)
{
    std::string printed;
    describe::integers(printed, values.slice(0, std::min(values.size(), describe::kLongestList)));
    if (values.size() > describe::kLongestList) {
        printed.insert(printed.size() - 1, ", ...");
    }
    describe::text(json, name, printed);
}

template <typename Info>
auto sequence_of(const Info &info, int) -> decltype(info.getSequenceNumber())
{
    return info.getSequenceNumber();
}

template <typename Info> int64_t sequence_of(const Info &, long) { return -1; }

template <typename Getter> bool agree_in(Calls calls, Getter get)
{
    auto is_like_first = [&](const Call &call) { return (call.*get)() == (calls[0].*get)(); };
    return std::all_of(calls.begin() + 1, calls.end(), is_like_first);
}

inline bool is_send(const Call &call) { return call.getCollectiveName() == "send"; }
inline bool is_recv(const Call &call) { return call.getCollectiveName() == "recv"; }

// PyTorch gives a send or a receive the peer's place in the group as its rank.
inline std::vector<int64_t> peers_of(Calls calls, bool (*is)(const Call &))
{
    std::vector<int64_t> found;
    for (const Call &call : calls) {
        const auto &ranks = call.getGroupRanks();
        auto at = static_cast<size_t>(call.getRank());
        if (is(call) && at < ranks.size()) {
            found.push_back(ranks[at]);
        }
    }
    return found;
}

// Names each once. Returns whether one has several calls.
inline bool peers(std::string &json, const std::string &name, const std::vector<int64_t> &all)
{
    std::vector<int64_t> found;
    for (int64_t peer : all) {
        if (!std::count(found.begin(), found.end(), peer)) {
            found.push_back(peer);
        }
    }
    if (found.size() == 1) {
        describe::number(json, name.c_str(), found[0]);
    } else if (!found.empty()) {
        describe::key(json, (name + "s").c_str());
        describe::integers(json, found);
    }
    return found.size() < all.size();
}

// Of calls of several types, in bytes. An exchange counts what it sends as in, and receives as out.
inline void sizes(std::string &json, Calls calls, bool is_exchange)
{
    bool has_one_type = agree_in(calls, &Call::getDType);
    int64_t in = 0, out = 0;
    for (const Call &call : calls) {
        auto scale = has_one_type ? 1 : static_cast<int64_t>(c10::elementSize(call.getDType()));
        in += is_exchange && is_recv(call) ? 0 : scale * call.getInMessageNelems();
        out += is_exchange && is_send(call) ? 0 : scale * call.getOutMessageNelems();
    }
    describe::text(json, "dtype", c10::toString(has_one_type ? calls[0].getDType() : at::kByte));
    describe::number(json, "In msg nelems", in);
    describe::number(json, "Out msg nelems", out);
}

// Of the calls that one kernel serves.
inline void describe_calls(std::string &json, Calls calls)
{
    const Call &first = calls[0];
    bool has_one_name = agree_in(calls, &Call::getCollectiveName);
    bool is_exchange = !has_one_name && std::all_of(calls.begin(), calls.end(), [](auto &call) {
        return is_send(call) || is_recv(call);
    });
    const char *mixed = is_exchange ? "sendrecv" : "coalesced";
    describe::text(json, "Collective name", has_one_name ? first.getCollectiveName() : mixed);
    sizes(json, calls, is_exchange);
    if (calls.size() == 1) {
        list_as_text(json, "In split size", first.getInputSplitSizes());
        list_as_text(json, "Out split size", first.getOutputSplitSizes());
    }
    describe::number(json, "Group size", first.getWorldSize());
    if (agree_in(calls, &Call::getRank)) {
        describe::number(json, "Rank", first.getRank());
    }
    auto targets = peers_of(calls, is_send), sources = peers_of(calls, is_recv);
    bool repeats_target = peers(json, "Dst Rank", targets);
    if (peers(json, "Src Rank", sources) || repeats_target) {
        describe::key(json, "Sends");
        describe::integers(json, targets);
        describe::key(json, "Receives");
        describe::integers(json, sources);
    }
    describe::number(json, "Global rank start", first.getGlobalRankStart());
    describe::number(json, "Global rank stride", first.getGlobalRankStride());
    describe::text(json, "Process Group Name", first.getProcessGroupName());
    describe::text(json, "Process Group Description", first.getProcessGroupDesc());
    list_as_text(json, "Process Group Ranks", first.getGroupRanks());
    // Last, since a graph's capture cuts it off.
    if (int64_t sequence = sequence_of(first, 0); sequence >= 0) {
        describe::number(json, "Seq", sequence);
    }
}

// Returns whether this thread is in the record of a collective.
inline bool describe_current(std::string &json)
{
    const Call *call = current();
    if (call) {
        describe_calls(json, *call);
    }
    return call;
}

// Calls that PyTorch holds back, to launch them as one kernel after their records have closed.
class Batch
{
  public:
    // Waiting and setting up have records too, with no elements.
    void add_current()
    {
        const Call *call = current();
        bool moves_data = call && (call->getInMessageNelems() || call->getOutMessageNelems());
        if (moves_data && calls_.size() <= kMostCalls) {
            calls_.push_back(*call);
        }
    }

    // Empties it. Several groups have a kernel each, and nothing tells which is whose.
    bool take(std::string &json)
    {
        std::vector<Call> calls;
        calls.swap(calls_);
        bool is_known = !calls.empty() && calls.size() <= kMostCalls &&
                        agree_in(calls, &Call::getProcessGroupName);
        if (is_known) {
            describe_calls(json, calls);
        }
        return is_known;
    }

  private:
    static constexpr size_t kMostCalls = 4096;
    std::vector<Call> calls_;
};

} // namespace collectives

#else

namespace collectives
{

inline bool describe_current(std::string &) { return false; }

struct Batch {
    void add_current() {}
    bool take(std::string &) { return false; }
};

} // namespace collectives

#endif
