// The gates of LSTM and GRU cells. fastnorm.h gives the formulas.
#pragma once

#include "core/simd.h"
#include "recurrent/table.h"

namespace fastnorm {
namespace {

FASTNORM_INLINE Vec sigmoid(Vec v) { return 1.f / (1.f + exp(-v)); }

// Some lanes of each of a step's rows.
struct Lanes {
  const CellStep& step;
  int first, count;

  FASTNORM_INLINE Vec get(const float* rows, int row = 0) const {
    return load(rows + int64_t{row} * step.units + first, count);
  }
  FASTNORM_INLINE Vec put(float* rows, int row, Vec v) const {
    store(rows + int64_t{row} * step.units + first, v, count);
    return v;
  }
  FASTNORM_INLINE Vec sum(int gate) const { return get(step.x, gate) + get(step.sums, gate); }
  FASTNORM_INLINE Vec kept(int row) const { return get(step.trace, row); }
  FASTNORM_INLINE Vec keep(int row, Vec v) const { return put(step.trace, row, v); }
  FASTNORM_INLINE void put_gradient(int gate, Vec v) const {
    put(step.x, gate, v), put(step.sums, gate, v);
  }
  // ReLU or tanh. tanh uses e^2v - 1, since e^2v would lose the digits of a small v.
  FASTNORM_INLINE Vec activate(Vec v) const {
    if (step.relu) return at_least(v, Vec{});
    const Vec e = expm1(clamp(v + v, -30.f, 30.f));
    return e / (e + 2.f);
  }
  // dy times the activation's slope, from its output.
  FASTNORM_INLINE Vec through(Vec dy, Vec y) const {
    return step.relu ? (y > 0 ? dy : Vec{}) : dy * mul_add(-y, y, splat(1));
  }
};

template <class Body>
FASTNORM_INLINE void for_each_unit(const CellStep& step, Body body) {
  for_each_vector(step.units, [&](int i, int n) FASTNORM_LAMBDA { body(Lanes{step, i, n}); });
}

FASTNORM_INLINE Vec through_sigmoid(Vec dy, Vec y) { return dy * y * (1.f - y); }

// Split into short loops, so that the processor can overlap their long dependency chains.
void lstm(const CellStep& given) {
  const CellStep s = given;
  for (int gate = 0; gate < 4; gate += 1 + gate % 2) {  // all but the candidate
    for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA { l.keep(1 + gate, sigmoid(l.sum(gate))); });
  }
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    const Vec fresh = l.kept(kInputGate) * l.keep(kCandidate, l.activate(l.sum(2)));
    l.put(s.c, 0, mul_add(l.kept(kForgetGate), l.keep(kOldCarry, l.get(s.c)), fresh));
  });
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    l.keep(kOldHidden, l.get(s.h));
    l.put(s.h, 0, l.kept(kOutputGate) * l.activate(l.get(s.c)));
  });
}

void lstm_backward(const CellStep& given) {
  const CellStep s = given;
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    const Vec i = l.kept(kInputGate), f = l.kept(kForgetGate), g = l.kept(kCandidate);
    const Vec o = l.kept(kOutputGate), old = l.kept(kOldCarry), dh = l.get(s.h);
    const Vec shown = l.activate(mul_add(f, old, i * g));
    const Vec dc = l.get(s.c) + l.through(dh * o, shown);
    l.put_gradient(0, through_sigmoid(dc * g, i));
    l.put_gradient(1, through_sigmoid(dc * old, f));
    l.put_gradient(2, l.through(dc * i, g));
    l.put_gradient(3, through_sigmoid(dh * shown, o));
    l.put(s.c, 0, dc * f), l.put(s.h, 0, Vec{});
  });
}

void gru_gates(const CellStep& given) {
  const CellStep s = given;
  for (int gate = 0; gate < 2; ++gate) {
    for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA { l.keep(1 + gate, sigmoid(l.sum(gate))); });
  }
}

void gru_output(const CellStep& given) {
  const CellStep s = given;
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    const Vec sum = l.keep(kRecurrentSum, l.get(s.sums, 2)), z = l.kept(kUpdateGate);
    const Vec reset = s.reset_after ? l.kept(kResetGate) * sum : sum;
    const Vec fresh = l.keep(kNewHidden, l.activate(l.get(s.x, 2) + reset));
    l.put(s.h, 0, mul_add(z, l.keep(kOldHidden, l.get(s.h)), (1.f - z) * fresh));
  });
}

void gru_backward(const CellStep& given) {
  const CellStep s = given;
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    const Vec z = l.kept(kUpdateGate), r = l.kept(kResetGate), fresh = l.kept(kNewHidden);
    const Vec dh = l.get(s.h), g = l.put(s.x, 2, l.through(dh * (1.f - z), fresh));
    l.put_gradient(0, through_sigmoid(dh * (l.kept(kOldHidden) - fresh), z));
    if (s.reset_after) l.put_gradient(1, through_sigmoid(g * l.kept(kRecurrentSum), r));
    l.put(s.sums, 2, s.reset_after ? g * r : g), l.put(s.h, 0, dh * z);
  });
}

void gru_reset_backward(const CellStep& given, const float* gradient) {
  const CellStep s = given;
  for_each_unit(s, [&](Lanes l) FASTNORM_LAMBDA {
    const Vec g = l.get(gradient), r = l.kept(kResetGate);
    l.put_gradient(1, through_sigmoid(g * l.kept(kOldHidden), r));
    l.put(s.h, 0, mul_add(g, r, l.get(s.h)));
  });
}

constexpr RecurrentLoops kRecurrentLoops = {lstm,       lstm_backward, gru_gates,
                                            gru_output, gru_backward,  gru_reset_backward};

}  // namespace
}  // namespace fastnorm
