// Finds raw ids in their vocabularies. A task is a range of one table's ids.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/common/arrays.h"
#include "cpu/common/tasks.h"

namespace dense_emb::cpu {
namespace {

constexpr int64_t kIdsPerTask = kTaskCost / (2 * kStepCost);
constexpr int64_t kAhead = 32;  // ids between a bucket's prefetch and its use

struct IdTask {
  Vocabulary vocabulary;
  int64_t begin;
  int64_t end;
};

// Threads that mark the same id write the same entry.
int64_t entry_of(const Slot& slot) { return __atomic_load_n(&slot.entry, __ATOMIC_RELAXED); }
void set_entry(Slot& slot, int64_t entry) {
  __atomic_store_n(&slot.entry, entry, __ATOMIC_RELAXED);
}

[[gnu::noinline]] Slot* probe(const Vocabulary vocabulary, Slot* bucket, int64_t id, Slot* none) {
  int64_t slot = bucket - vocabulary.slots;
  for (int64_t left = vocabulary.slot_count; left > 0; --left, slot = vocabulary.after(slot)) {
    if (!is_occupied(entry_of(vocabulary.slots[slot]))) break;
    if (vocabulary.slots[slot].id == id) return vocabulary.slots + slot;
  }
  return none;
}

// Nearly every id lies in its own bucket, but where in it is a coin's toss, so no branch asks that.
inline Slot* find(const Vocabulary& vocabulary, Slot* bucket, int64_t id, Slot* none) {
  const int matches = (bucket[0].id == id) | (bucket[1].id == id) << 1 | (bucket[2].id == id) << 2;
  Slot* const slot = bucket + __builtin_ctz(matches | 8);
  const bool is_found = (slot->id == id) & is_occupied(entry_of(*slot));
  return __builtin_expect(is_found, true) ? slot : probe(vocabulary, bucket, id, none);
}

// Returns whether any id has no row.
template <Finding kFinding, class Id>
bool find_all(const IdTask task, const Id* const ids, int64_t* const results) {
  const Vocabulary vocabulary = task.vocabulary;
  const uint64_t seed = vocabulary.header->seed, stamp = vocabulary.header->clock;
  Slot* buckets[kAhead];
  const auto prefetch = [&](uint64_t i) {
    Slot* const bucket = vocabulary.slots + vocabulary.first_slot(ids[i], seed);
    __builtin_prefetch(buckets[i % kAhead] = bucket);
  };
  for (int64_t i = task.begin; i < std::min(task.begin + kAhead, task.end); ++i) prefetch(i);

  Slot none = {}, unread = {};
  bool has_new_ids = false;
  for (uint64_t i = task.begin, end = task.end; i < end; ++i) {
    Slot* const bucket = buckets[i % kAhead];
    if (i + kAhead < end) prefetch(i + kAhead);
    Slot* const slot = find(vocabulary, bucket, ids[i], &none);
    const int64_t entry = entry_of(*slot), marked = with_stamp(entry, stamp);
    if constexpr (kFinding == Finding::kUnmark) {
      if (slot != &none && results[i] != marked) set_entry(*slot, results[i]);
    } else {
      results[i] = kFinding == Finding::kRows ? row_in(entry) : entry;
    }
    if constexpr (kFinding == Finding::kMark) {
      // A hot id is written once, or its line would go back and forth between the cores.
      Slot* const targets[] = {&unread, slot};
      set_entry(*targets[(entry != marked) & (entry != 0)], marked);
      has_new_ids |= entry == 0;
    }
  }
  return has_new_ids;
}

template <class Id>
bool run_task(const IdTask& task, const Id* ids, const IdSearch& search) {
  int64_t* const results = search.results;
  if (!task.vocabulary.header) {
    if (search.finding == Finding::kRows) {
      std::copy(ids + task.begin, ids + task.end, results + task.begin);
    } else {
      std::fill(results + task.begin, results + task.end, -1);
    }
    return false;
  }
  switch (search.finding) {
    case Finding::kRows:
      return find_all<Finding::kRows>(task, ids, results);
    case Finding::kEntries:
      return find_all<Finding::kEntries>(task, ids, results);
    case Finding::kMark:
      return find_all<Finding::kMark>(task, ids, results);
    default:
      return find_all<Finding::kUnmark>(task, ids, results);
  }
}

// Every id gets one task, whatever the offsets are. Bad ones are the lookup's to report.
std::vector<IdTask> plan_tasks(const IdSearch& search) {
  std::vector<IdTask> tasks;
  int64_t begin = 0;
  for (size_t run = 0; run < search.runs.size(); ++run) {
    int64_t end = search.bags.id_count;
    if (run + 1 < search.runs.size()) {
      end = std::clamp(read_offset(search.bags, search.runs[run + 1].first_bag), begin, end);
    }
    for (int64_t pieces = ceil_div(end - begin, kIdsPerTask); pieces > 0; --pieces) {
      tasks.push_back({search.runs[run].vocabulary, begin, begin + (end - begin) / pieces});
      begin = tasks.back().end;
    }
  }
  return tasks;
}

}  // namespace

Fault CpuBackend::find_ids(const IdSearch& search, Context& context) {
  const std::vector<IdTask> tasks = plan_tasks(search);
  const bool marks = search.finding == Finding::kMark;
  if (marks) {
    if (const Fault fault = check_offsets(search.bags, context).fault) return fault;
    *search.status = {};
    for (const Vocabulary& vocabulary : search.vocabularies) {
      search.status->has_late_clock |= ++vocabulary.header->clock >= Vocabulary::kLateClock;
    }
  }
  std::atomic<bool> has_new_ids = false;
  with_elements(search.ids, [&](const auto* ids) {
    run_tasks(tasks.size(), search.bags.id_count * 2 * kStepCost, context, [&](int64_t task) {
      if (run_task(tasks[task], ids, search)) has_new_ids = true;
    });
  });
  if (marks) search.status->has_new_ids = has_new_ids;
  if (search.finding == Finding::kUnmark) {
    for (const Vocabulary& vocabulary : search.vocabularies) --vocabulary.header->clock;
  }
  return {};
}

}  // namespace dense_emb::cpu
