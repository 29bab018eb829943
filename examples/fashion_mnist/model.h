#pragma once

#include <Eigen/Core>
#include <cstdint>

#include "dataset.h"

// A network with one hidden layer, trained by SGD with momentum. It knows nothing of Lightship.
struct Model {
  // Every process draws its own weights. The job starts from those of one replica.
  Model();

  // Adds the gradient of the batch's mean loss to `gradients`, and returns that loss.
  float AddGradients(const Batch& batch);

  // `progress` runs from 0 to 1 over the training, and lowers the learning rate.
  void Update(double progress);

  // The share of the images that the model labels correctly.
  double Accuracy(const Batch& batch) const;

  // The CRC-32 of the weights.
  uint32_t Hash() const;

  // Each vector holds all the layers, end to end.
  Eigen::VectorXf weights;
  Eigen::VectorXf velocity;
  Eigen::VectorXf gradients;
};
