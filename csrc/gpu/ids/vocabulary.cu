// Finds raw ids in their vocabularies, and gives new ones their slots and first values.
#include "gpu/common/descriptors.h"
#include "gpu/ids/vocabulary.h"

namespace dense_emb::gpu {
namespace {

DE_DEVICE int64_t first_slot(const Vocabulary& vocabulary, int64_t id) {
  return vocabulary.first_slot(id, load(&vocabulary.header->seed));
}

// The slot that holds `id`, or null.
DE_DEVICE Slot* find(const Vocabulary& vocabulary, int64_t id) {
  int64_t place = first_slot(vocabulary, id);
  for (int64_t left = vocabulary.slot_count; left > 0; --left, place = vocabulary.after(place)) {
    Slot* const slot = vocabulary.slots + place;
    const int64_t held = load(&slot->id), entry = load(&slot->entry);
    if (!is_occupied(entry)) break;
    if (held == id) return slot;
  }
  return nullptr;
}

// A thread for each bag, or one if there is none.
struct CheckOffsets {
  Bags bags;
  MarkStatus* status;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t bag = global_thread(block);
    if (bag >= bags.count && bag > 0) return;
    const bool is_good = bags.count > 0
                             ? read_bag(bags, bag).is_good
                             : read_offset(bags, 0) == 0 && (bags.spare_ids || bags.id_count == 0);
    if (!is_good) store(&status->has_bad_offsets, int64_t{1});
  }
};

// A thread for each vocabulary. Without a `status`, it turns the clock back.
struct MoveClocks {
  Descriptors<Vocabulary> vocabularies;
  MarkStatus* status;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (i >= vocabularies.count || (status && load(&status->has_bad_offsets))) return;
    uint64_t* const clock = &vocabularies[i].header->clock;
    const uint64_t now = status ? load(clock) + 1 : load(clock) - 1;
    store(clock, now);
    if (status && now >= Vocabulary::kLateClock) store(&status->has_late_clock, int64_t{1});
  }
};

// A thread for each id, which finds its table by the offsets. Threads that mark the same id write
// the same entry, and at least one of them has read the old one.
struct FindIds {
  IndexArray ids;
  Bags bags;
  Descriptors<IdSearch::Run> runs;
  Finding finding;
  int64_t* results;
  MarkStatus* status;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block);
    if (i >= bags.id_count || (status && load(&status->has_bad_offsets))) return;
    const auto first_id = [&](const IdSearch::Run& run) {
      return read_offset(bags, run.first_bag);
    };
    const Vocabulary vocabulary = runs[runs.find(i, first_id)].vocabulary;
    const int64_t id = read(ids, i);
    if (!vocabulary.header) return store(results + i, finding == Finding::kRows ? id : -1);

    Slot* const slot = find(vocabulary, id);
    const int64_t entry = slot ? load(&slot->entry) : 0;
    if (finding == Finding::kRows) return store(results + i, row_in(entry));
    const int64_t marked = with_stamp(entry, load(&vocabulary.header->clock));
    if (finding == Finding::kUnmark) {
      if (slot && load(results + i) != marked) store(&slot->entry, load(results + i));
      return;
    }
    store(results + i, entry);
    if (finding != Finding::kMark) return;
    if (!slot) store(&status->has_new_ids, int64_t{1});
    if (slot && entry != marked) store(&slot->entry, marked);
  }
};

// A claim takes the place of an empty slot's stamp. No stamp has its top bit, and an earlier pair
// has the higher claim.
DE_DEVICE uint32_t claim_of(int64_t pair) { return UINT32_MAX - static_cast<uint32_t>(pair); }
DE_DEVICE uint32_t* claim_in(Slot* slot) { return reinterpret_cast<uint32_t*>(&slot->entry) + 1; }

// A thread for each pair. A known id gets its entry at once. For a new one, the thread claims a
// slot, and carries the lower of the two claims on to the next. In whatever order the threads run,
// each pair so ends where it would if they were inserted one by one.
struct ClaimSlots {
  IdInsertion insertion;

  DE_DEVICE void operator()(int64_t block) const {
    const Vocabulary vocabulary = insertion.vocabulary;
    const int64_t i = global_thread(block);
    if (i >= insertion.count) return;
    const int64_t id = load(&insertion.pairs[i].id), entry = load(&insertion.pairs[i].entry);
    if (!is_occupied(entry)) return;
    if (Slot* const slot = find(vocabulary, id)) return store(&slot->entry, entry);
    uint32_t claim = claim_of(i);
    int64_t place = first_slot(vocabulary, id);
    for (int64_t left = vocabulary.slot_count; left > 0 && claim != 0; --left) {
      if (Slot* const slot = vocabulary.slots + place; !is_occupied(load(&slot->entry))) {
        claim = smaller(claim, atomic_max(claim_in(slot), claim));
      }
      place = vocabulary.after(place);
    }
  }
};

// A thread for each pair, which looks for its claim and writes the pair over it.
struct FillClaimedSlots {
  IdInsertion insertion;

  DE_DEVICE void operator()(int64_t block) const {
    const Vocabulary vocabulary = insertion.vocabulary;
    const int64_t i = global_thread(block);
    if (i >= insertion.count) return;
    const int64_t id = load(&insertion.pairs[i].id), entry = load(&insertion.pairs[i].entry);
    if (!is_occupied(entry)) return;
    int64_t place = first_slot(vocabulary, id);
    for (int64_t left = vocabulary.slot_count; left > 0; --left, place = vocabulary.after(place)) {
      Slot* const slot = vocabulary.slots + place;
      const int64_t found = load(&slot->entry);
      if (found == 0) return;
      if (found != with_stamp(0, claim_of(i))) continue;
      store(&slot->id, id);
      return store(&slot->entry, entry);
    }
  }
};

// A thread for each element.
struct DrawRows {
  RowDrawing drawing;

  DE_DEVICE void operator()(int64_t block) const {
    const int64_t i = global_thread(block), row = i / drawing.width;
    if (row >= drawing.count) return;
    const auto column = static_cast<int32_t>(i - row * drawing.width);
    const uint64_t choices =
        RowDrawing::choices(drawing.key_of(load(drawing.ids + row)), column / 2);
    const auto quantile = [&](int which) {
      return load(drawing.quantiles + RowDrawing::choice(choices, column % 2 * 2 + which));
    };
    store(drawing.rows + i, (quantile(0) + quantile(1)) * drawing.deviation);
  }
};

}  // namespace

void launch_find_ids(const IdSearch& search, Context& context) {
  const bool marks = search.finding == Finding::kMark, unmarks = search.finding == Finding::kUnmark;
  const auto [runs, vocabularies] = send_descriptors(
      context, search.runs, marks || unmarks ? search.vocabularies : std::vector<Vocabulary>());
  const MoveClocks move_clocks = {vocabularies, search.status};
  if (marks) {
    fill_zero(search.status, sizeof(MarkStatus), context.stream);
    launch(CheckOffsets{search.bags, search.status}, blocks_for(std::max(search.bags.count, 1)),
           context);
    launch(move_clocks, blocks_for(vocabularies.count), context);
  }
  launch(FindIds{search.ids, search.bags, runs, search.finding, search.results, search.status},
         blocks_for(search.bags.id_count), context);
  if (unmarks) launch(move_clocks, blocks_for(vocabularies.count), context);
}

void launch_insert_ids(const IdInsertion& insertion, Context& context) {
  launch(ClaimSlots{insertion}, blocks_for(insertion.count), context);
  launch(FillClaimedSlots{insertion}, blocks_for(insertion.count), context);
}

void launch_draw_rows(const RowDrawing& drawing, Context& context) {
  launch(DrawRows{drawing}, blocks_for(drawing.count * drawing.width), context);
}

}  // namespace dense_emb::gpu
