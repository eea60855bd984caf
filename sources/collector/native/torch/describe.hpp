// An op's arguments as the members of a JSON object, under the names that Kineto gives them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <string>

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

} // namespace describe
