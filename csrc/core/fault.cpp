#include "core/fault.h"

#include "core/message.h"

namespace dense_emb {
namespace {

std::string feature_name(int32_t feature, const std::string& feature_names) {
  std::istringstream lines(feature_names);
  std::string name;
  for (int32_t line = 0; line <= feature; ++line) {
    if (!std::getline(lines, name)) return std::to_string(feature);
  }
  return name;
}

std::string describe(const Fault& fault, const std::string& feature_names) {
  const std::string offset = message("offsets[", fault.position, "] is ", fault.value);
  switch (fault.kind) {
    case Fault::kBadId:
      return message("feature ", feature_name(fault.feature, feature_names), " has id ",
                     fault.value, " at position ", fault.position,
                     " of indices, but its table has ", fault.bound, " rows");
    case Fault::kLateStart:
      return message(offset, ", but offsets must start at 0");
    case Fault::kOffsetOutside:
      return message(offset, ", but offsets must lie between 0 and len(indices) = ", fault.bound);
    case Fault::kOffsetFalls:
      return message(offset, " after ", fault.bound, ", but offsets must never fall");
    default:
      return message(offset, ", but offsets must end at len(indices) = ", fault.bound,
                     ". The closing entry may be missing: offsets has one entry per bag and one"
                     " more. If the last ids are spare, a pooled lookup takes spare_indices=True");
  }
}

[[noreturn]] void throw_for(const Fault& fault, const std::string& text) {
  if (fault.kind == Fault::kBadId) throw IndexError(text);
  throw ValueError(text);
}

}  // namespace

void raise(const Fault& fault, const std::string& feature_names) {
  throw_for(fault, describe(fault, feature_names));
}

void raise_from_earlier_call(const Fault& fault) {
  throw_for(fault, message("in an earlier call, ", describe(fault, ""), ". That call took ",
                           fault.kind == Fault::kBadId ? "bad ids as absent" : "bad bags as empty",
                           ". Set DENSE_EMB_SYNC_ERRORS=1 to have the call itself raise"));
}

}  // namespace dense_emb
