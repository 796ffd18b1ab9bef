// Lines are filtered first and columns second, each in fixed point and rounded to bytes. The
// weights of an axis share the finest scale at which the largest still fits 16 bits.
#include "media/resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace sapwood::media {
namespace {

double radius_of(Filter filter) {
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic ? 2 : 1;
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double response(Filter filter, double distance) {
  if (distance >= radius_of(filter)) {
    return 0;
  }
  if (filter == Filter::kLanczos) {
    return sinc(distance) * sinc(distance / 3);
  }
  if (filter == Filter::kBilinear) {
    return 1 - distance;
  }
  // Keys' cubic, with a slope of -1/2 at distance 1.
  return distance < 1 ? (1.5 * distance - 2.5) * distance * distance + 1
                      : ((-0.5 * distance + 2.5) * distance - 4) * distance + 2;
}

// How each output along one axis comes from a run of inputs.
class Axis {
 public:
  struct Run {
    int first = 0;
    std::vector<int16_t> weights;
  };

  Axis(int inputs, int outputs, Filter filter) : runs_(outputs) {
    const double scale = static_cast<double>(inputs) / outputs;
    const double stretch = std::max(scale, 1.0);
    const double radius = radius_of(filter) * stretch;
    std::vector<std::vector<double>> shares(outputs);
    double largest = 0;
    for (int output = 0; output < outputs; ++output) {
      const double center = scale * (output + 0.5);
      const int end = std::min(static_cast<int>(std::floor(center + radius + 0.5)), inputs);
      runs_[output].first = std::max(static_cast<int>(std::floor(center - radius + 0.5)), 0);
      for (int input = runs_[output].first; input < end; ++input) {
        shares[output].push_back(response(filter, std::abs(input - center + 0.5) / stretch));
      }
      const double total = std::accumulate(shares[output].begin(), shares[output].end(), 0.0);
      for (double& share : shares[output]) {
        share /= total;
        largest = std::max(largest, share);
      }
    }
    while (bits_ < kMostBits && std::lround(std::ldexp(largest, bits_ + 1)) <= INT16_MAX) {
      ++bits_;
    }
    for (int output = 0; output < outputs; ++output) {
      for (const double share : shares[output]) {
        runs_[output].weights.push_back(static_cast<int16_t>(std::lround(share * (1 << bits_))));
      }
    }
  }

  const Run& run(int output) const { return runs_[output]; }
  int bits() const { return bits_; }

 private:
  static constexpr int kMostBits = 22;

  std::vector<Run> runs_;
  int bits_ = 0;
};

uint8_t to_byte(int32_t sum, int bits) {
  return std::clamp((sum + (1 << (bits - 1))) >> bits, 0, 255);
}

Image resize_lines(const Image& image, int width, Filter filter) {
  const Axis axis(image.width, width, filter);
  const int bits = axis.bits();
  Image resized(width, image.height);
  for (int y = 0; y < image.height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* input = image.pixel(axis.run(x).first, y);
      int32_t sums[kChannels] = {};
      for (const int16_t weight : axis.run(x).weights) {
        for (int32_t& sum : sums) {
          sum += weight * *input++;
        }
      }
      std::ranges::transform(sums, resized.pixel(x, y),
                             [bits](int32_t sum) { return to_byte(sum, bits); });
    }
  }
  return resized;
}

Image resize_columns(const Image& image, int height, Filter filter) {
  const Axis axis(image.height, height, filter);
  const int bits = axis.bits();
  Image resized(image.width, height);
  std::vector<int32_t> sums(size_t{kChannels} * image.width);
  for (int y = 0; y < height; ++y) {
    std::ranges::fill(sums, 0);
    int line = axis.run(y).first;
    for (const int16_t weight : axis.run(y).weights) {
      const uint8_t* input = image.pixel(0, line++);
      for (int32_t& sum : sums) {
        sum += weight * static_cast<int16_t>(*input++);
      }
    }
    std::ranges::transform(sums, resized.pixel(0, y),
                           [bits](int32_t sum) { return to_byte(sum, bits); });
  }
  return resized;
}

}  // namespace

Image resize(Image image, int width, int height, Filter filter) {
  if (width != image.width) {
    image = resize_lines(image, width, filter);
  }
  if (height != image.height) {
    image = resize_columns(image, height, filter);
  }
  return image;
}

}  // namespace sapwood::media
