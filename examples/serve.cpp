// Runs a saved model on libtorch, with no Python. docs/serving.md says how to build it.
//
//   serve MODEL INDICES OFFSETS [GPU_LIBRARY]
//   serve model.pt2 7,8,9 0,2,3
//   serve model.pt2 '"ann","bob",-7' 0,2,3      a dynamic table also takes strings
//
// MODEL is an AOTInductor package (.pt2) or a TorchScript file. Prints a line for each output row.
#include <ATen/ops/tensor.h>
#include <dense_emb.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>
#include <iostream>
#include <sstream>

namespace {

at::Tensor parse_integers(const std::string& text) {
  std::vector<int64_t> values;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, ',');) {
    const bool is_string = word.size() >= 2 && word.front() == '"' && word.back() == '"';
    values.push_back(is_string ? dense_emb::hash_string(word.substr(1, word.size() - 2))
                               : std::stoll(word));
  }
  return at::tensor(values, at::kLong);
}

at::Tensor run(const std::filesystem::path& model, at::Tensor indices, at::Tensor offsets) {
  const c10::InferenceMode inference_mode;
  if (model.extension() == ".pt2") {
    return torch::inductor::AOTIModelPackageLoader(model).run({indices, offsets}).at(0);
  }
  return torch::jit::load(model, indices.device()).forward({indices, offsets}).toTensor();
}

void print_rows(const at::Tensor& output) {
  const auto rows = output.accessor<double, 2>();
  std::cout.precision(17);
  for (int64_t row = 0; row < rows.size(0); ++row) {
    for (int64_t column = 0; column < rows.size(1); ++column) std::cout << rows[row][column] << ' ';
    std::cout << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4 && count != 5) {
    std::cerr << "usage: serve MODEL INDICES OFFSETS [GPU_LIBRARY]\n";
    return 2;
  }
  try {
    const at::Device device = count == 5 ? at::kCUDA : at::kCPU;
    if (device.is_cuda()) dense_emb::load_gpu_backend(arguments[4]);
    const at::Tensor output = run(arguments[1], parse_integers(arguments[2]).to(device),
                                  parse_integers(arguments[3]).to(device));
    dense_emb::check_errors();  // a GPU does not raise a bad id by itself
    print_rows(output.to(at::kCPU, at::kDouble));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
