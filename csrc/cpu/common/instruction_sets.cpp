// Chooses, at run time, among the compiled copies of the forward's kernels and the backward's.
#include <atomic>

#include "core/message.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {

namespace baseline {
extern const ForwardKernels kForward;
extern const BackwardKernels kBackward;
}  // namespace baseline
namespace avx2 {
extern const ForwardKernels kForward;
extern const BackwardKernels kBackward;
}  // namespace avx2
namespace avx512 {
extern const ForwardKernels kForward;
extern const BackwardKernels kBackward;
}  // namespace avx512

namespace {

struct InstructionSet {
  const char* name;
  RowKernels kernels;
  RowKernels for_ragged_rows = kernels;
};

std::vector<InstructionSet> find_usable() {
  std::vector<InstructionSet> sets = {{"baseline", {baseline::kForward, baseline::kBackward}}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with all of these has F16C too, which older Clangs cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    sets.push_back({"avx2", {avx2::kForward, avx2::kBackward}});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(
          {"avx512", {avx512::kForward, avx512::kBackward}, {avx2::kForward, avx2::kBackward}});
    }
  }
#endif
  return sets;
}

const std::vector<InstructionSet> usable = find_usable();
std::atomic<const InstructionSet*> in_use = &usable.back();

}  // namespace

const RowKernels& row_kernels() { return in_use.load()->kernels; }

const RowKernels& column_kernels(int64_t width) {
  const bool is_ragged = width < 64 && width % 16 != 0;
  return is_ragged ? in_use.load()->for_ragged_rows : row_kernels();
}

std::string instruction_set() { return in_use.load()->name; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : usable) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : usable) {
    if (name == set.name) return in_use.store(&set);
  }
  throw ValueError(message("this processor has no instruction set '", name, "'"));
}

}  // namespace dense_emb::cpu
