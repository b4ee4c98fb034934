// Gives the CUDA kernels their workspace and launch table. The tests' host build uses this too.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "binding.h"
#include "cuda/launch_table.h"

namespace fused_ce::cuda {

// The tables that replace kLaunchTable, by device and dtype. Python passes each as flat rows.
class LaunchTables {
 public:
  static std::vector<int64_t> defaults() {
    std::vector<int64_t> flat;
    for (const Tuning& t : kLaunchTable) {
      flat.insert(flat.end(), {t.max_row_bytes, t.forward_threads, t.backward_threads,
                               t.two_pass_threads, t.two_pass_shared_kib});
    }
    return flat;
  }

  static void set(int64_t device, int64_t dtype, std::vector<int64_t> flat) {
    STD_TORCH_CHECK(dtype >= 0 && dtype <= 2, "fused_ce: a launch table's dtype is 0, 1 or 2");
    STD_TORCH_CHECK(flat.size() % kColumns == 0, "fused_ce: a launch table has whole rows");
    std::vector<Tuning> table;
    for (const int64_t* row = flat.data(); row != flat.data() + flat.size(); row += kColumns) {
      STD_TORCH_CHECK(row[0] > (table.empty() ? 0 : table.back().max_row_bytes),
                      "fused_ce: a launch table's row sizes must rise");
      STD_TORCH_CHECK(row[4] >= 0 && row[4] <= 1024, "fused_ce: shared KiB must be 0 to 1024");
      table.push_back({row[0], threads(row[1]), threads(row[2]), threads(row[3]), int(row[4])});
    }
    STD_TORCH_CHECK(table.empty() || table.back().max_row_bytes == kAnyBytes,
                    "fused_ce: a launch table's last row must take any size");
    const std::lock_guard lock(mutex_);
    tables_[{device, DType(dtype)}] = table;
  }

  static Tuning find(int64_t device, const Problem& p) {
    const int64_t row_bytes = int64_t{p.classes} * bytes_of(p.logits.dtype);
    const std::lock_guard lock(mutex_);
    const std::vector<Tuning>& table = tables_[{device, p.logits.dtype}];
    const Tuning* row = table.empty() ? kLaunchTable : table.data();
    while (row_bytes > row->max_row_bytes) ++row;
    return *row;
  }

 private:
  static constexpr int kColumns = 5;
  static inline std::mutex mutex_;
  static inline std::map<std::pair<int64_t, DType>, std::vector<Tuning>> tables_;

  static int threads(int64_t count) {
    STD_TORCH_CHECK(count >= 1 && count <= 1024 && (count & (count - 1)) == 0,
                    "fused_ce: threads must be a power of two up to 1024");
    return int(count);
  }
};

template <class Library>
void register_launch_tables(Library& m, const std::string& backend) {
  const std::string defaults = backend + "_default_launch_table";
  const std::string set = backend + "_set_launch_table";
  m.def((defaults + "() -> int[]").c_str());
  m.impl(defaults.c_str(), TORCH_BOX(&LaunchTables::defaults));
  m.def((set + "(int device, int dtype, int[] table) -> ()").c_str());
  m.impl(set.c_str(), TORCH_BOX(&LaunchTables::set));
}

// A Backend for binding.h. Queue(tensor) enters the tensor's `device`, and has its `stream`.
template <class Queue>
class BackendOn {
 public:
  static void forward(const Problem& p, const Tensor& like) {
    run(like, &p, [&](const Context& context) {
      with_dtype(p.logits.dtype, [&]<class T>(T) { cuda::forward<T>(p, context); });
    });
  }

  static void backward(const Problem& p, const Tensor& like) {
    run(like, &p, [&](const Context& context) {
      with_dtype(p.logits.dtype, [&]<class T>(T) { cuda::backward<T>(p, context); });
    });
  }

  static void pack(const Packing& packing, const Tensor& like) {
    run(like, nullptr, [&](const Context& context) { pack_message(packing, context); });
  }

  static void merge(const Problem& p, const Messages& messages, const Tensor& like) {
    run(like, nullptr, [&](const Context& context) { merge_messages(p, messages, context); });
  }

 private:
  // Only a problem with logits has a row in the launch table.
  template <class Launch>
  static void run(const Tensor& like, const Problem* p, Launch launch) {
    const Queue queue(like);
    // torch's allocator orders reuse on the current stream, so this may be freed once launched.
    MaybeTensor memory;
    const auto workspace = [&](size_t bytes) {
      float* data;
      memory = Allocator(like).allocate(data, {int64_t(bytes / sizeof(float))});
      return static_cast<void*>(data);
    };
    launch(Context{queue.stream, p ? LaunchTables::find(queue.device, *p) : Tuning{}, workspace});
  }
};

}  // namespace fused_ce::cuda
