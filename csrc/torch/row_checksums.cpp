// A checksum of each row of bytes, and the rows whose checksums differ from known ones.
#include "cpu/checksums/changed_rows.h"
#include "torch/backends.h"
#include "torch/operator_context.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

// Without its results.
RowChecksums describe(const Tensor& rows, const MaybeTensor& known, OperatorContext& context) {
  require(rows.scalar_type() == ScalarType::Byte && rows.dim() == 2 &&
              (rows.size(1) < 2 || rows.stride(1) == 1),
          "rows must be 2-D uint8, with adjacent columns");
  RowChecksums job = {address_of(rows), rows.size(0), rows.size(1), rows.stride(0), {}, {}, {}};
  if (job.row_bytes == 0) job.row_stride = 0;  // such a tensor has no address
  if (!known) return job;
  require(known->scalar_type() == ScalarType::Long && sizes_of(*known) == Sizes{job.count} &&
              known->is_contiguous() && device_of(*known) == device_of(rows),
          "known must be contiguous int64, with an entry for each row, on the rows' device");
  job.known = reinterpret_cast<const uint64_t*>(address_of(context.readable(*known)));
  return job;
}

// The checksums, or with `known` whether each differs.
void row_checksums(Stack stack) {
  const auto rows = stack.take<Tensor>();
  const auto known = stack.take<MaybeTensor>();
  OperatorContext context(device_of(rows));
  RowChecksums job = describe(rows, known, context);
  const ScalarType type = known ? ScalarType::Bool : ScalarType::Long;
  const Tensor result = context.new_tensor(Purpose::kOutput, {job.count}, type);
  if (known) {
    job.differs = reinterpret_cast<uint8_t*>(address_of(result));
  } else {
    job.checksums = reinterpret_cast<uint64_t*>(address_of(result));
  }
  backend_for(device_of(rows)).row_checksums(job, context);
  stack.give(result);
}

// The arrays of `ChangedRows` in their order, and what they add to the digest.
void changed_rows(Stack stack) {
  const auto rows = stack.take<Tensor>();
  const auto known = stack.take<Tensor>();
  require(device_of(rows).is_cpu(), "rows must be on the CPU");
  OperatorContext context(device_of(rows));
  RowChecksums job = describe(rows, known, context);
  job.differs = context.workspace<uint8_t>(job.count);
  backend_for(device_of(rows)).row_checksums(job, context);
  Tensors results;
  const auto array = [&](const Sizes& sizes, ScalarType type) {
    results.push_back(context.new_tensor(Purpose::kOutput, sizes, type));
    return address_of(results.back());
  };
  const auto allocate = [&](int64_t count) {
    return cpu::ChangedRows{reinterpret_cast<int64_t*>(array({count}, ScalarType::Long)),
                            array({count, job.row_bytes}, ScalarType::Byte),
                            reinterpret_cast<uint64_t*>(array({count}, ScalarType::Long))};
  };
  const uint64_t added = cpu::copy_changed_rows(job, allocate, context);
  stack.give(results[0], results[1], results[2], static_cast<int64_t>(added));
}

// No program stores them.
const Overload kChecksums("row_checksums.planned(Tensor rows, Tensor? known) -> Tensor",
                          boxed<row_checksums>);
const Overload kChanged(
    "changed_rows.planned(Tensor rows, Tensor known) -> (Tensor, Tensor, Tensor, int)",
    boxed<changed_rows>);

}  // namespace
}  // namespace dense_emb
