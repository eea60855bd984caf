// An op's arguments as the members of a JSON object, under the names that Kineto gives them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <string>

// Older releases spell the collectives' metadata differently from one to the next.
#if KS_TORCH_VERSION >= 204 && __has_include(<torch/csrc/distributed/c10d/ParamCommsUtils.hpp>)
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>
#define KS_HAS_COLLECTIVES 1
#endif

namespace describe
{

constexpr size_t kLongestList = 30; // Kineto's limit too

inline void key(std::string &json, const char *name)
{
    json.append(json.empty() ? "{\"" : ",\"").append(name).append("\":");
}

inline void number(std::string &json, const char *name, int64_t value)
{
    key(json, name);
    json += std::to_string(value);
}

inline void text(std::string &json, const char *name, const std::string &value)
{
    key(json, name);
    json += '"';
    for (char byte : value) {
        if (byte == '"' || byte == '\\') {
            json += '\\';
        }
        json += static_cast<unsigned char>(byte) < ' ' ? ' ' : byte;
    }
    json += '"';
}

template <typename Items, typename Print>
void list(std::string &json, const Items &items, Print print)
{
    json += '[';
    for (size_t at = 0; at < items.size(); at++) {
        json += at ? ", " : "";
        print(items[at]);
    }
    json += ']';
}

inline void integers(std::string &json, c10::IntArrayRef values)
{
    list(json, values, [&](int64_t value) { json += std::to_string(value); });
}

inline void extents(std::string &json, const c10::IValue &value, bool strides)
{
    if (value.isTensorList() && value.toListRef().size() <= kLongestList) {
        return list(json, value.toListRef(), [&](const auto &one) { extents(json, one, strides); });
    }
    const at::Tensor *tensor = value.isTensor() ? &value.toTensor() : nullptr;
    // Asking any of these for plain sizes or strides throws.
    if (!tensor || !tensor->defined() || tensor->is_nested() ||
        tensor->unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
        (strides && tensor->layout() != at::kStrided)) {
        return integers(json, {});
    }
    integers(json, strides ? tensor->strides() : tensor->sizes());
}

inline std::string type_of(const c10::IValue &value)
{
    if (value.isTensor()) {
        return value.toTensor().defined() ? std::string(value.toTensor().dtype().name()) : "";
    }
    if (value.isTensorList()) {
        return "TensorList";
    }
    if (value.isList() && (value.toListRef().empty() || value.toListRef()[0].isScalar())) {
        return "ScalarList";
    }
    return value.isScalar() ? "Scalar" : "";
}

inline void shapes(std::string &json, const at::RecordFunction &fn)
{
    auto inputs = fn.inputs();
    if (inputs.empty()) {
        return;
    }
    key(json, "Input Dims");
    list(json, inputs, [&](const auto &input) { extents(json, input, false); });
    key(json, "Input Strides");
    list(json, inputs, [&](const auto &input) { extents(json, input, true); });
    key(json, "Input type");
    list(json, inputs, [&](const auto &input) { json += '"' + type_of(input) + '"'; });
}

#ifdef KS_HAS_COLLECTIVES
// Kineto writes these lists as strings, and tools such as HTA expect that.
inline void list_as_text(std::string &json, const char *name, c10::IntArrayRef values)
{
    std::string printed;
    integers(printed, values.slice(0, std::min(values.size(), kLongestList)));
    if (values.size() > kLongestList) {
        printed.insert(printed.size() - 1, ", ...");
    }
    text(json, name, printed);
}

template <typename Info>
auto sequence_of(const Info &info, int) -> decltype(info.getSequenceNumber())
{
    return info.getSequenceNumber();
}

template <typename Info> int64_t sequence_of(const Info &, long) { return -1; }
#endif

// Returns whether this op is the record of a collective.
inline bool collective([[maybe_unused]] std::string &json,
                       [[maybe_unused]] const at::RecordFunction &fn)
{
#ifdef KS_HAS_COLLECTIVES
    auto *found = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PARAM_COMMS_INFO);
    if (const auto *info = dynamic_cast<const torch::ParamCommsDebugInfo *>(found)) {
        text(json, "Collective name", info->getCollectiveName());
        text(json, "dtype", c10::toString(info->getDType()));
        number(json, "In msg nelems", info->getInMessageNelems());
        number(json, "Out msg nelems", info->getOutMessageNelems());
        list_as_text(json, "In split size", info->getInputSplitSizes());
        list_as_text(json, "Out split size", info->getOutputSplitSizes());
        number(json, "Group size", info->getWorldSize());
        number(json, "Rank", info->getRank());
        number(json, "Global rank start", info->getGlobalRankStart());
        number(json, "Global rank stride", info->getGlobalRankStride());
        text(json, "Process Group Name", info->getProcessGroupName());
        text(json, "Process Group Description", info->getProcessGroupDesc());
        list_as_text(json, "Process Group Ranks", info->getGroupRanks());
        if (int64_t sequence = sequence_of(*info, 0); sequence >= 0) {
            number(json, "Seq", sequence);
        }
        return true;
    }
#endif
    return false;
}

} // namespace describe
