// What the two C++ programs share: the model and its checkpoint.
#pragma once

#include <lightship/lightship.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <thread>

using Vector = std::array<double, 3>;

inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::exit(1);
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Least squares on 50 samples, one to a batch, by SGD with momentum.
struct Model {
  void AddGradient(int64_t batch, Vector& gradient) const {
    const double i = batch % 50;
    const Vector x = {std::sin(i), std::cos(2 * i), 1};
    const double error = weights[0] * x[0] + weights[1] * x[1] + weights[2] - std::cos(3 * i);
    for (int j = 0; j < 3; ++j) gradient[j] += error * x[j];
  }

  void Apply(const Vector& gradient) {
    for (int j = 0; j < 3; ++j) {
      velocity[j] = 0.5 * velocity[j] + gradient[j];
      weights[j] -= 0.1 * velocity[j];
    }
  }

  Vector weights = {};
  Vector velocity = {};
};

inline void Save(const std::string& folder, const lightship::Manager& manager, const Model& model) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder + "/new", std::ios::binary).write((const char*)&model, sizeof model)
      << manager.SaveProgress();
  std::filesystem::rename(folder + "/new", folder + "/checkpoint");
}

inline void Load(const std::string& folder, lightship::Manager& manager, Model& model) {
  std::ifstream file(folder + "/checkpoint", std::ios::binary);
  if (!file.read((char*)&model, sizeof model)) return;
  Check(manager.RestoreProgress({std::istreambuf_iterator<char>(file), {}}));
}

// Reports a commit, and saves after every tenth.
inline void Committed(const std::string& folder, const lightship::Manager& manager,
                      const Model& model) {
  const Vector& w = model.weights;
  std::printf("step %ld %.17g %.17g %.17g\n", manager.step(), w[0], w[1], w[2]);
  std::fflush(stdout);
  if (manager.is_primary() && manager.step() % 10 == 0) Save(folder, manager, model);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}
