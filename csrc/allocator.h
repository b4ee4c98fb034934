// Checks and allocates tensors on the device of a call's first tensor.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace fused_ce {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

inline DType dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  STD_TORCH_CHECK(
      type == ScalarType::Float || type == ScalarType::BFloat16 || type == ScalarType::Half,
      "fused_ce: the kernels take float32, bfloat16 and float16");
  return type == ScalarType::Float      ? DType::kFloat32
         : type == ScalarType::BFloat16 ? DType::kBFloat16
                                        : DType::kHalf;
}

class Allocator {
 public:
  explicit Allocator(const Tensor& first) : first_(first), device_(device_of(first)) {}

  bool holds(const Tensor& tensor) const { return device_of(tensor) == device_; }

  template <class T>
  T* flat(const Tensor& tensor, int64_t count, const char* name) const {
    const ScalarType dtype = std::is_same_v<T, float> ? ScalarType::Float : ScalarType::Long;
    STD_TORCH_CHECK(tensor.scalar_type() == dtype && tensor.numel() == count &&
                        tensor.is_contiguous() && holds(tensor),
                    "fused_ce: ", name, " must be ", count, " contiguous ",
                    std::is_same_v<T, float> ? "float32" : "int64",
                    " values on the logits' device");
    return static_cast<T*>(const_cast<void*>(tensor.const_data_ptr()));
  }

  template <class T>
  T* flat(const MaybeTensor& tensor, int64_t count, const char* name) const {
    return tensor ? flat<T>(*tensor, count, name) : nullptr;
  }

  Numbers numbers(const Tensor& tensor, int64_t count, const char* name) const {
    STD_TORCH_CHECK(tensor.numel() == count && tensor.is_contiguous() && holds(tensor),
                    "fused_ce: ", name, " must be ", count,
                    " contiguous values on the logits' device");
    return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor)};
  }

  Numbers numbers(const MaybeTensor& tensor, int64_t count, const char* name) const {
    return tensor ? numbers(*tensor, count, name) : Numbers{};
  }

  template <class T>
  Tensor allocate(T*& data, Sizes sizes) const {
    const int32_t dtype =
        std::is_same_v<T, float> ? aoti_torch_dtype_float32() : aoti_torch_dtype_int64();
    const Tensor tensor = contiguous(sizes, dtype);
    data = static_cast<T*>(tensor.mutable_data_ptr());
    return tensor;
  }

  Tensor allocate(Numbers& numbers, Sizes sizes, DType dtype) const {
    const Tensor tensor =
        contiguous(sizes, dtype == DType::kFloat32    ? aoti_torch_dtype_float32()
                          : dtype == DType::kBFloat16 ? aoti_torch_dtype_bfloat16()
                                                      : aoti_torch_dtype_float16());
    numbers = {tensor.mutable_data_ptr(), dtype};
    return tensor;
  }

  // Dense, with the first tensor's dtype, sizes and order of strides, as from torch.empty_like.
  Tensor allocate_like_first() const {
    const Sizes sizes = first_.sizes(), given = first_.strides();
    int64_t strides[3];
    STD_TORCH_CHECK(sizes.size() <= 3, "fused_ce: logits must have 2 or 3 dimensions");
    // A dimension that repeats, with a stride of 0, goes outermost.
    const auto rank_of = [&](size_t i) { return given[i] ? given[i] : INT64_MAX; };
    for (size_t i = 0; i < sizes.size(); ++i) {
      strides[i] = 1;
      for (size_t j = 0; j < sizes.size(); ++j) {
        const bool is_inner = rank_of(j) < rank_of(i) || (rank_of(j) == rank_of(i) && j > i);
        if (is_inner) strides[i] *= sizes[j];
      }
    }
    int32_t dtype;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(first_.get(), &dtype));
    return empty(sizes, strides, dtype);
  }

 private:
  const Tensor& first_;
  int device_;

  static int device_of(const Tensor& tensor) {
    return tensor.is_cpu() ? -1 : tensor.get_device_index();
  }

  // Of up to two dimensions.
  Tensor contiguous(Sizes sizes, int32_t dtype) const {
    const int64_t strides[] = {sizes.size() == 2 ? sizes[1] : 1, 1};
    return empty(sizes, strides, dtype);
  }

  // Not by new_empty, whose boxed call would show in a small batch's time.
  Tensor empty(Sizes sizes, const int64_t* strides, int32_t dtype) const {
    int32_t device_type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first_.get(), &device_type));
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype, device_type, device_,
                                 &handle) == AOTI_TORCH_SUCCESS) {
      return Tensor(handle);
    }
    // torch's C interface drops the exception. These are its words, which batch-size finders look
    // for, and fused_ce/_kernels/library.py reads the size to raise torch's own error.
    int64_t bytes = aoti_torch_dtype_element_size(dtype);
    for (const int64_t size : sizes) bytes *= size;
    const std::string cause =
        device_ < 0 ? "DefaultCPUAllocator: can't allocate memory." : "CUDA out of memory.";
    throw std::runtime_error(cause + " fused_ce tried to allocate " + std::to_string(bytes) +
                             " bytes.");
  }
};

}  // namespace fused_ce
