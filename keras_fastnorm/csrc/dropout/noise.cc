#include "dropout/noise.h"

#include "dropout/philox.h"

namespace fastnorm {
namespace {

// TensorFlow widens each word of a seed to 64 bits, and scrambles them into a key and a stream.
void scramble(NoiseOperands& o) {
  uint32_t x[1][4] = {{o.key[0], 0u - (o.key[0] >> 31), o.key[1], 0u - (o.key[1] >> 31)}};
  philox_rounds(x, {0x3ec8f720, 0x02461e29},
                [](uint32_t a, uint32_t b, uint32_t& low, uint32_t& high) {
                  low = a * b, high = static_cast<uint32_t>(uint64_t{a} * b >> 32);
                });
  o.key[0] = x[0][0], o.key[1] = x[0][1], o.stream[0] = x[0][2], o.stream[1] = x[0][3];
}

}  // namespace

Noise::Noise(const fastnorm_noise& noise, int64_t count) {
  if (!(noise.keep > 0 && noise.keep <= 1)) {
    reject("Expected `keep` to be above 0 and at most 1. Received: " + std::to_string(noise.keep));
  }
  operands_.rate = noise.rate, operands_.keep = noise.keep, operands_.scale = 1 / noise.keep;
  const DropoutLoops& loops = active_isa().dropout;
  const std::string generator = &given(noise.generator, "generator");
  if (generator == "bits") {
    loop_ = loops.bits, group_ = 8;
    operands_.bits = static_cast<const uint8_t*>(
        data(noise.state, "noise", FASTNORM_UINT8, {ceil_div(count, 8)}, "a bit for each element"));
    return;
  }
  const auto* seed =
      static_cast<const uint32_t*>(data(noise.state, "noise", FASTNORM_INT32, {2}, "a seed"));
  operands_.key[0] = seed[0], operands_.key[1] = seed[1];
  if (generator == "philox") {
    loop_ = loops.philox, group_ = 4;
    scramble(operands_);
  } else if (generator == "threefry") {
    loop_ = loops.threefry, group_ = 1;
  } else {
    reject("Expected `generator` to be philox, threefry or bits. Received: " + generator);
  }
}

const float* Noise::factors(int64_t first, int count, float* spare) const {
  const int before = static_cast<int>(first % group_);
  loop_(operands_, first / group_, static_cast<int>(ceil_div(before + count, group_)), spare);
  return spare + before;
}

}  // namespace fastnorm
