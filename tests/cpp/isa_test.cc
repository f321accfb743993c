#include "core/isa.h"

#include "harness.h"
#include "norm/table.h"
#include "update/table.h"

namespace fastnorm::testing {
namespace {

TEST(every_supported_set_can_be_selected_and_no_other) {
  CHECK(supported_isas()[0] != nullptr);
  for (const Isa* const* isa = supported_isas(); *isa; ++isa) {
    CHECK(select_isa((*isa)->name) && &active_isa() == *isa);
    CHECK(!select_isa("mmx") && &active_isa() == *isa);
  }
}

ISA_TEST(unknown_names_have_no_kernels) {
  CHECK(active_isa().norm.find({"softmax", 0, {}}, DType::kFloat32) == nullptr);
  CHECK(active_isa().update.find("adafactor") == nullptr);
}

}  // namespace
}  // namespace fastnorm::testing
