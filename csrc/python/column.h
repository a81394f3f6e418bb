// One feature's bags of ids or sample weights, as `pack` reads them from the host's memory.
//
// A reader adds values and ends bags. The rules for values are here, so that they are the same for
// every container. Errors complete the sentence "This feature ...".
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace dense_emb {

// Numbers in another library's buffer.
struct Numbers {
  enum Kind { kSigned, kUnsigned, kFloat };

  Kind kind;
  int64_t bytes;  // of each
  const char* data;
  int64_t stride;  // in bytes, of any sign
  int64_t count;

  Numbers slice(int64_t start, int64_t end) const {
    return {kind, bytes, data + start * stride, stride, end - start};
  }
  int64_t integer(int64_t index) const;
  double real(int64_t index) const;
};

struct HashedTable {
  int64_t rows;
  int64_t padding;  // negative for none

  int64_t row(std::string_view id) const;
  int64_t row(uint64_t id) const;
};

class Column {
 public:
  // Sample weights are kept as doubles, and ids as int64.
  // Raw ids are any 64 bits or strings. With a `table` they are hashed to its rows.
  Column(bool holds_weights, bool holds_raw_ids, std::optional<HashedTable> table)
      : holds_weights_(holds_weights), holds_raw_ids_(holds_raw_ids), table_(table) {}

  void add_signed(int64_t value);
  void add_unsigned(uint64_t value);
  // `bytes` is the width that it had, which says how large an integer it holds exactly.
  void add_float(double value, int64_t bytes);
  void add_text(std::string_view text);
  // A long run is not read until `write_values`, so that it is copied only once. `owner` keeps it.
  void add_numbers(const Numbers& numbers, const std::shared_ptr<void>& owner);
  // Notes that entry `place` of the next bag to end is left out.
  void add_null(int64_t place) { nulls_.push_back(bags() << 32 | place); }
  void add_null_bag() {
    add_null(0);
    end_bag(0);
  }
  void end_bag(int64_t length);
  void end_alike_bags(int64_t count, int64_t length);
  // Returns where the caller must write their lengths.
  int32_t* end_bags(int64_t count);

  // These two walk a source that has `has_nulls()`, `is_null(i)` and `add(column, start, end)`.
  template <class Source>
  void add_bag(const Source& source, int64_t start, int64_t end);
  template <class Source>
  void add_bag_for_each(const Source& source, int64_t count);

  // Checks that this column holds the lengths of bags of `values` values in all.
  std::vector<int64_t> as_lengths(int64_t values) const;
  // Gathers the single values of a flat column into bags.
  void regroup(const Column& lengths);

  void write_values(int64_t* out) const;
  void write_ends(int64_t* out, int64_t first) const;

  bool holds_weights() const { return holds_weights_; }
  // pandas marks a missing id with NaN. As a sample weight, NaN is a number.
  bool nan_is_null() const { return !holds_weights_; }
  bool holds_empty_string() const { return holds_empty_string_; }
  // Of raw ids.
  bool mixes_numbers_and_strings() const { return 0 < strings_ && strings_ < size_; }
  int64_t size() const { return size_; }
  int64_t bags() const { return lengths_.size() + alike_bags_; }
  // Each is `bag << 32 | place`.
  const std::vector<int64_t>& nulls() const { return nulls_; }
  // Of the widest float in any buffer, or 0.
  int64_t float_bytes() const { return float_bytes_; }

  bool nested = false;  // given as bags, rather than as one value a bag

 private:
  struct Borrowed {
    size_t converted_before;
    Numbers numbers;
    std::shared_ptr<void> owner;
  };

  void list_alike_bags();
  void append(int64_t bits);
  void convert(const Numbers& numbers, int64_t* out) const;
  void require_fits(uint64_t value) const;

  bool holds_weights_;
  bool holds_raw_ids_;
  std::optional<HashedTable> table_;
  int64_t float_bytes_ = 0;
  int64_t strings_ = 0;
  bool holds_empty_string_ = false;

  int64_t size_ = 0;
  std::vector<int64_t> converted_;
  std::vector<Borrowed> borrowed_;

  // The last bags, if they have one length, are only counted.
  std::vector<int32_t> lengths_;
  int64_t alike_bags_ = 0;
  int64_t alike_length_ = 0;
  std::vector<int64_t> nulls_;
};

// Refuses more ids or bags than a lookup takes.
void require_within_limit(int64_t count);

// Calls `run(start, end)` for each run of entries that are not null, and `null(i)` for the others.
template <class Source, class Run, class Null>
void for_each_run(const Source& source, int64_t start, int64_t end, Run run, Null null) {
  if (source.has_nulls()) {
    for (int64_t i = start; i < end; ++i) {
      if (!source.is_null(i)) continue;
      if (start < i) run(start, i);
      null(i);
      start = i + 1;
    }
  }
  if (start < end) run(start, end);
}

template <class Source>
void Column::add_bag(const Source& source, int64_t start, int64_t end) {
  require_within_limit(end - start);
  const int64_t before = size_;
  for_each_run(
      source, start, end, [&](int64_t from, int64_t to) { source.add(*this, from, to); },
      [&](int64_t i) { add_null(i - start); });
  end_bag(size_ - before);
}

template <class Source>
void Column::add_bag_for_each(const Source& source, int64_t count) {
  require_within_limit(count);
  for_each_run(
      source, 0, count,
      [&](int64_t from, int64_t to) {
        source.add(*this, from, to);
        end_alike_bags(to - from, 1);
      },
      [&](int64_t) { add_null_bag(); });
}

}  // namespace dense_emb
