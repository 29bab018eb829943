#include "model.h"

#include <zlib.h>

#include <cmath>
#include <random>

namespace {

constexpr int kHidden = 256;
constexpr int kParameters = kHidden * (kPixels + 1) + kClasses * (kHidden + 1);

constexpr float kInitialSpread = 0.04F;
constexpr double kLearningRate = 0.05;
constexpr float kMomentum = 0.9F;
constexpr float kWeightDecay = 5e-4F;

// A view of a flat vector as the layers. Matrix may be const.
template <typename Matrix>
struct Layers {
  explicit Layers(auto* flat)
      : hidden(flat, kHidden, kPixels),
        hidden_bias(hidden.data() + hidden.size(), kHidden, 1),
        output(hidden_bias.data() + hidden_bias.size(), kClasses, kHidden),
        output_bias(output.data() + output.size(), kClasses, 1) {}

  Eigen::Map<Matrix> hidden;
  Eigen::Map<Matrix> hidden_bias;
  Eigen::Map<Matrix> output;
  Eigen::Map<Matrix> output_bias;
};

struct Activations {
  Eigen::MatrixXf hidden;
  Eigen::MatrixXf logits;
};

Activations Forward(const Layers<const Eigen::MatrixXf>& layers, const Eigen::MatrixXf& images) {
  Activations result;
  result.hidden = ((layers.hidden * images).colwise() + layers.hidden_bias.col(0)).cwiseMax(0.0F);
  result.logits = (layers.output * result.hidden).colwise() + layers.output_bias.col(0);
  return result;
}

}  // namespace

Model::Model()
    : weights(kParameters),
      velocity(Eigen::VectorXf::Zero(kParameters)),
      gradients(Eigen::VectorXf::Zero(kParameters)) {
  std::mt19937 random(std::random_device{}());
  std::normal_distribution<float> normal(0, kInitialSpread);
  for (float& weight : weights) weight = normal(random);
}

float Model::AddGradients(const Batch& batch) {
  const Layers<const Eigen::MatrixXf> layers(weights.data());
  const auto [hidden, logits] = Forward(layers, batch.images);
  const auto samples = static_cast<float>(logits.cols());

  // Softmax and cross-entropy.
  float loss = 0;
  Eigen::MatrixXf d_logits = logits;
  for (Eigen::Index i = 0; i < logits.cols(); ++i) {
    const Eigen::ArrayXf shifted = logits.col(i).array() - logits.col(i).maxCoeff();
    const float sum = shifted.exp().sum();
    loss += std::log(sum) - shifted(batch.labels[i]);
    d_logits.col(i) = shifted.exp() / sum;
    d_logits(batch.labels[i], i) -= 1;
  }
  d_logits /= samples;
  Eigen::MatrixXf d_hidden = layers.output.transpose() * d_logits;
  d_hidden = (hidden.array() > 0).select(d_hidden, 0.0F);

  Layers<Eigen::MatrixXf> sums(gradients.data());
  sums.output.noalias() += d_logits * hidden.transpose();
  sums.output_bias += d_logits.rowwise().sum();
  sums.hidden.noalias() += d_hidden * batch.images.transpose();
  sums.hidden_bias += d_hidden.rowwise().sum();
  return loss / samples;
}

void Model::Update(double progress) {
  velocity = kMomentum * velocity + gradients + kWeightDecay * weights;
  weights -= static_cast<float>(kLearningRate * (1 - progress)) * velocity;
}

double Model::Accuracy(const Batch& batch) const {
  const Eigen::MatrixXf logits =
      Forward(Layers<const Eigen::MatrixXf>(weights.data()), batch.images).logits;
  double right = 0;
  for (Eigen::Index i = 0; i < logits.cols(); ++i) {
    Eigen::Index guess = 0;
    logits.col(i).maxCoeff(&guess);
    if (guess == batch.labels[i]) ++right;
  }
  return right / static_cast<double>(logits.cols());
}

uint32_t Model::Hash() const {
  return crc32(0, reinterpret_cast<const Bytef*>(weights.data()), kParameters * sizeof(float));
}
