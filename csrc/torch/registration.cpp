#include "torch/registration.h"

#include <atomic>
#include <list>
#include <mutex>

namespace dense_emb {
namespace {

using Library = torch::stable::detail::StableLibrary;

std::atomic<void (*)()> exception_translator = nullptr;

// Not globals, which another file's overloads might be defined before.
Library& new_library(Library::Kind kind, const char* dispatch_key) {
  static std::list<Library> libraries;
  return libraries.emplace_back(kind, "dense_emb", dispatch_key, __FILE__, __LINE__);
}

std::vector<std::pair<std::string, BoxedKernel>>& gpu_kernels() {
  static std::vector<std::pair<std::string, BoxedKernel>> kernels;
  return kernels;
}

}  // namespace

Overload::Overload(const std::string& schema, BoxedKernel kernel, Devices devices) {
  static Library& schemas = new_library(Library::Kind::FRAGMENT, nullptr);
  static Library& cpu = new_library(Library::Kind::IMPL, "CPU");
  static Library& all = new_library(Library::Kind::IMPL, "CompositeExplicitAutograd");
  schemas.def(schema.c_str());
  if (!kernel) return;
  const std::string name = schema.substr(0, schema.find('('));
  (devices == kAll ? all : cpu).impl(name.c_str(), kernel);
  if (devices == kWithKernels) gpu_kernels().emplace_back(name, kernel);
}

std::string with_layout(const std::string& name, const std::string& rest) {
  return name +
         "(Tensor indices, Tensor offsets, SymInt[] table_shapes, int[] feature_tables, "
         "int[] feature_modes, SymInt[] feature_padding, SymInt[] batch_sizes, int[] row_shards, "
         "bool flat, bool spare_indices, " +
         rest;
}

std::string with_plan(const std::string& name, const std::string& rest) {
  return name + "(int plan, Tensor indices, Tensor? offsets, " + rest;
}

void register_gpu_operators() {
  static std::once_flag once;
  std::call_once(once, [] {
    Library& library = new_library(Library::Kind::IMPL, "CUDA");  // ROCm's devices too
    for (const auto& [name, kernel] : gpu_kernels()) library.impl(name.c_str(), kernel);
  });
}

void set_exception_translator(void (*translate)()) { exception_translator = translate; }

void rethrow_translated() {
  if (const auto translate = exception_translator.load()) translate();
  throw;
}

}  // namespace dense_emb
