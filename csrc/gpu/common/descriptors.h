// How arrays of descriptors reach a kernel: a few as its arguments, and more through one upload.
#pragma once

#include <tuple>
#include <vector>

#include "gpu/common/arrays.h"
#include "gpu/common/launch.h"

namespace dense_emb::gpu {

template <class T>
constexpr int kMaxInlineDescriptors = smaller<int>(32, 3584 / sizeof(T));

template <class T>
struct Descriptors {
  const T* uploaded;  // null if they fit in `inlined`
  int32_t count;
  T inlined[kMaxInlineDescriptors<T>];

  DE_DEVICE T operator[](int32_t i) const {
    return get(i, [](const T& all) { return all; });
  }

  template <class Field>
  DE_DEVICE auto get(int32_t i, const Field& field) const {
    if (uploaded) return field(load(uploaded + i));
    return field(inlined[i]);
  }

  // The last of [begin, end) that starts at or before `place`, by `start(descriptor)`.
  template <class Start>
  DE_DEVICE int32_t find(int32_t begin, int32_t end, int64_t place, const Start& start) const {
    return partition_point(begin + 1, end, [&](int32_t i) { return get(i, start) <= place; }) - 1;
  }

  template <class Start>
  DE_DEVICE int32_t find(int64_t place, const Start& start) const {
    return find(0, count, place, start);
  }
};

struct HostBytes {
  const void* data;
  size_t size;
};

// Copies `parts` end to end into the workspace, with one launch and no wait.
const char* upload(std::initializer_list<HostBytes> parts, Context& context);

template <class... T>
std::tuple<Descriptors<T>...> send_descriptors(Context& context, const std::vector<T>&... arrays) {
  static_assert(((sizeof(T) % alignof(int64_t) == 0) && ...));
  const auto bytes_to_upload = [](const auto& array) {
    using Item = std::decay_t<decltype(array[0])>;
    return array.size() > kMaxInlineDescriptors<Item> ? array.size() * sizeof(Item) : 0;
  };
  const char* next = upload({HostBytes{arrays.data(), bytes_to_upload(arrays)}...}, context);
  const auto describe = [&](const auto& array) {
    Descriptors<std::decay_t<decltype(array[0])>> result = {};
    result.count = static_cast<int32_t>(array.size());
    if (const size_t bytes = bytes_to_upload(array)) {
      result.uploaded = reinterpret_cast<decltype(result.uploaded)>(next);
      next += bytes;
    } else {
      std::copy(array.begin(), array.end(), result.inlined);
    }
    return result;
  };
  return {describe(arrays)...};
}

}  // namespace dense_emb::gpu
