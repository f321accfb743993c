// The optimizer's part of fastnorm.h.
#include <algorithm>
#include <cstring>

#include "core/checks.h"
#include "update/update.h"

namespace fastnorm {
namespace {

void expect_count(int64_t received, int64_t expected, const char* what) {
  if (received == expected) return;
  reject("Expected " + std::to_string(expected) + " " + what +
         ". Received: " + std::to_string(received));
}

// A list of tensors, whose shapes the other lists must have.
class Variables {
 public:
  Variables(fastnorm_tensors list, const char* name) {
    for (int64_t i = 0; i < list.count; ++i) shapes_.push_back(shape_of(at(list, i, name), name));
    parameters.resize(shapes_.size());
    for (size_t i = 0; i < shapes_.size(); ++i) parameters[i].size = element_count(shapes_[i]);
  }

  // Calls `place(parameter, data)` for each tensor of the `part`-th list within `list`.
  template <class Place>
  void read(fastnorm_tensors list, int part, const char* name, Place place) {
    for (size_t i = 0; i < shapes_.size(); ++i) {
      const fastnorm_tensor* tensor = at(list, part * shapes_.size() + i, name);
      place(parameters[i], floats(tensor, name, shapes_[i], "its variable"));
    }
  }

  void read_gradient(size_t i, fastnorm_tensors list, const fastnorm_rows* rows) {
    Parameter& p = parameters[i];
    Shape shape = shapes_[i];
    if (rows && rows->sparse) {
      if (shape.empty() || rows->count < 0)
        reject("Expected a sparse gradient to have a non-scalar variable and a row count >= 0.");
      const int64_t limit = std::exchange(shape[0], rows->count);
      p.slice = limit ? p.size / limit : 0;
      for (int64_t number = 0; number < rows->count; ++number) {
        const int64_t row = (&given(rows->indices, "indices"))[number];
        if (row >= limit) reject("A gradient's index is out of range: " + std::to_string(row));
        if (row >= 0) p.places.emplace_back(row, number);
      }
      std::sort(p.places.begin(), p.places.end());
    }
    p.gradient = floats(at(list, i, "gradient"), "gradient", shape, "its variable");
  }

  std::vector<Parameter> parameters;

 private:
  static const fastnorm_tensor* at(fastnorm_tensors list, int64_t index, const char* name) {
    return &given(list.items, name) + index;
  }

  std::vector<Shape> shapes_;
};

void place_weights(Parameter& p, float* at) { p.weights = at; }
void place_gradient(Parameter& p, float* at) { p.gradient = at; }

Clipping parse_clipping(const std::string& name) {
  if (name == "none") return Clipping::kNone;
  if (name == "value") return Clipping::kValue;
  if (name == "norm") return Clipping::kNorm;
  if (name == "global_norm") return Clipping::kGlobalNorm;
  reject("Expected the clipping to be none, value, norm or global_norm. Received: " + name);
}

Update read(const fastnorm_step& step, const RuleKernels& rule) {
  expect_count(step.coefficient_count, rule.coefficients, "coefficients");
  if (step.accumulation_steps < 1) reject("Expected at least one accumulation step.");
  Update update;
  update.rule = step.rule;
  if (rule.coefficients > 0) {
    const float* first = &given(step.coefficients, "coefficients");
    update.coefficients.assign(first, first + rule.coefficients);
  }
  update.learning_rate = step.learning_rate;
  update.loss_scale = step.loss_scale;
  update.weight_decay = step.weight_decay;
  update.clipping = parse_clipping(&given(step.clipping, "clipping"));
  update.clip = step.clip;
  update.other_squares = step.other_squares;
  update.accumulation_steps = step.accumulation_steps;
  return update;
}

}  // namespace
}  // namespace fastnorm

using namespace fastnorm;

int fastnorm_update(const fastnorm_step* step, fastnorm_tensors variables, fastnorm_tensors state,
                    fastnorm_tensors gradients, float* clip_factor, fastnorm_error* error) {
  return guarded(error, [&] {
    const RuleKernels* rule = active_isa().update.find(&given(given(step, "step").rule, "rule"));
    if (!rule) reject(std::string("No kernel for the update rule '") + step->rule + "'.");
    const Update update = read(*step, *rule);
    const bool accumulates = update.accumulation_steps > 1;
    const int lists = rule->slots + accumulates;
    Variables all(variables, "variable");
    expect_count(state.count, variables.count * lists, "state variables");
    expect_count(gradients.count, variables.count, "gradients");
    expect_count(std::strlen(&given(step->decays, "decays")), variables.count, "decay flags");
    given(clip_factor, "clip_factor");

    all.read(variables, 0, "variable", place_weights);
    for (int list = 0; list < lists; ++list) {
      all.read(state, list, "state", [&](Parameter& p, float* at) {
        (list < rule->slots ? p.slots[list] : p.accumulator) = at;
      });
    }
    for (int64_t i = 0; i < variables.count; ++i) {
      all.read_gradient(i, gradients, step->rows ? step->rows + i : nullptr);
      all.parameters[i].decays = step->decays[i] == '1';
    }

    *clip_factor = step->due ? apply_update(update, all.parameters) : 1;
    if (!step->due && accumulates) accumulate_gradients(update.loss_scale, all.parameters);
  });
}

int fastnorm_average(fastnorm_tensors variables, fastnorm_tensors averages, float momentum,
                     bool overwrite, fastnorm_error* error) {
  return guarded(error, [&] {
    Variables all(variables, "variable");
    expect_count(averages.count, variables.count, "averages");
    all.read(variables, 0, "variable", place_weights);
    all.read(averages, 0, "average", [](Parameter& p, float* at) { p.slots[0] = at; });
    update_averages(momentum, overwrite, all.parameters);
  });
}

int fastnorm_all_finite(fastnorm_tensors gradients, bool* finite, fastnorm_error* error) {
  return guarded(error, [&] {
    Variables all(gradients, "gradient");
    all.read(gradients, 0, "gradient", place_gradient);
    given(finite, "finite");
    *finite = gradients_finite(all.parameters);
  });
}
