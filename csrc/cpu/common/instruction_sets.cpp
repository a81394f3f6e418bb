// Chooses, at run time, among the compiled copies of row_kernels.cpp.
#include <atomic>

#include "core/message.h"
#include "cpu/common/row_kernels.h"

namespace dense_emb::cpu {

namespace baseline {
extern const RowKernels kRowKernels;
}
namespace avx2 {
extern const RowKernels kRowKernels;
}
namespace avx512 {
extern const RowKernels kRowKernels;
}

namespace {

struct InstructionSet {
  const char* name;
  const RowKernels* kernels;
  const RowKernels* for_ragged_rows = kernels;
};

std::vector<InstructionSet> find_usable() {
  std::vector<InstructionSet> sets = {{"baseline", &baseline::kRowKernels}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with both of these has F16C too, which older Clangs cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", &avx2::kRowKernels});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &avx512::kRowKernels, &avx2::kRowKernels});
    }
  }
#endif
  return sets;
}

const std::vector<InstructionSet> usable = find_usable();
std::atomic<const InstructionSet*> in_use = &usable.back();

}  // namespace

const RowKernels& row_kernels() { return *in_use.load()->kernels; }

const RowKernels& column_kernels(int64_t width) {
  const bool is_ragged = width < 64 && width % 16 != 0;
  return is_ragged ? *in_use.load()->for_ragged_rows : row_kernels();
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
