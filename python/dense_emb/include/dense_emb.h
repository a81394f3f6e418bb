// For a C++ program that runs saved models on libtorch. Loading libdense_emb.so registers the
// operators, so a program on the CPU needs nothing from here. docs/serving.md has an example.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dense_emb {

// Gives GPU tensors their kernels. `path` names libdense_emb_cuda.so or libdense_emb_hip.so,
// whichever matches libtorch. Call it before any lookup. Throws if the library does not load.
void load_gpu_backend(const std::string& path);

// Waits for the GPU, and throws the bad id (std::out_of_range) or offset (std::invalid_argument)
// that an earlier lookup recorded. On the CPU the lookup itself throws.
void check_errors();

// The id that `pack` gives a dynamic table for this string: the XXH64 of its UTF-8 bytes.
int64_t hash_string(std::string_view text);

}  // namespace dense_emb
