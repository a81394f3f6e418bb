// A checksum of each row of bytes, or whether it differs from a known one.
#include "core/checksum.h"
#include "torch/backends.h"
#include "torch/operator_context.h"
#include "torch/registration.h"

namespace dense_emb {
namespace {

void row_checksums(Stack stack) {
  const auto rows = stack.take<Tensor>();
  const auto known = stack.take<MaybeTensor>();
  require(rows.scalar_type() == ScalarType::Byte && rows.dim() == 2 &&
              (rows.size(1) < 2 || rows.stride(1) == 1),
          "rows must be 2-D uint8, with adjacent columns");
  const DeviceId device = device_of(rows);
  const int64_t count = rows.size(0);
  require(!known || (known->scalar_type() == ScalarType::Long && sizes_of(*known) == Sizes{count} &&
                     known->is_contiguous() && device_of(*known) == device),
          "known must be contiguous int64, with an entry for each row, on the rows' device");
  OperatorContext context(device);
  const Tensor result =
      context.new_tensor(Purpose::kOutput, {count}, known ? ScalarType::Bool : ScalarType::Long);
  RowChecksums job = {address_of(rows), count, rows.size(1), rows.stride(0), {}, {}, {}};
  if (job.row_bytes == 0) job.row_stride = 0;  // such a tensor has no address
  if (known) {
    job.known = reinterpret_cast<const uint64_t*>(address_of(context.readable(*known)));
    job.differs = reinterpret_cast<uint8_t*>(address_of(result));
  } else {
    job.checksums = reinterpret_cast<uint64_t*>(address_of(result));
  }
  backend_for(device).row_checksums(job, context);
  stack.give(result);
}

// No program stores it.
const Overload kOverload("row_checksums.planned(Tensor rows, Tensor? known) -> Tensor",
                         boxed<row_checksums>);

}  // namespace
}  // namespace dense_emb
