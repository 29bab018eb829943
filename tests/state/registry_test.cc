#include "client/src/state/registry.h"

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "client/src/state/checksum.h"
#include "client/src/state/hashing.h"
#include "client/src/state/manifest.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::client {
namespace {

using test::Fails;
using test::Require;
using testing::ElementsAre;
using Use = StateRegistry::Use;
using Floats = std::vector<float>;
constexpr auto kMisfit = absl::StatusCode::kFailedPrecondition;

absl::StatusOr<State> SaveNothing() { return State(); }
absl::Status LoadNothing(const State&) { return absl::OkStatus(); }

Floats FloatsOf(const Tensor& tensor) {
  const auto* data = static_cast<const float*>(tensor.data());
  return {data, data + tensor.count()};
}

// One of each kind of state, all filled with `value`.
struct Model {
  explicit Model(float value) : weights(3, value), statistics(2, value), moment(2, value) {
    Require(registry.Add("weights", Tensor(weights), {}));
    Require(registry.Add("statistics", Tensor(statistics), {.replicated = false}));
    Require(registry.Add(
        "optimizer", [this] { return State{steps, {{"moment", Tensor(moment)}}}; },
        [this](const State& state) {
          steps = state.metadata;
          moment = FloatsOf(state.tensors.at(0).tensor);
          return absl::OkStatus();
        },
        {}));
  }

  Floats weights;
  Floats statistics;
  Floats moment;
  std::string steps = "0";
  StateRegistry registry;
};

Snapshot Captured(const StateRegistry& registry) {
  return Require(registry.Save(Use::kServeAll)).snapshot;
}

std::vector<NamedHash> HashesOf(const StateRegistry& registry, std::optional<uint64_t> sample = {},
                                bool beside = false) {
  return Require(Hashing(Require(registry.Save(Use::kAudit)), sample, beside).Take());
}

std::vector<std::string> Differences(const StateRegistry& a, const StateRegistry& b) {
  const std::vector<NamedHash> ours = HashesOf(a);
  const std::vector<NamedHash> theirs = HashesOf(b);
  std::vector<std::string> names;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (ours[i].hash != theirs.at(i).hash) names.push_back(ours[i].name);
  }
  return names;
}

TEST(Registry, RefusesBadRegistrations) {
  StateRegistry registry;
  for (const std::string& name :
       std::vector<std::string>{"", "a\n", "\xff", std::string(257, 'a')}) {
    EXPECT_THAT(registry.Add(name, Tensor(), {}),
                Fails(absl::StatusCode::kInvalidArgument, "1 to 256 bytes of printable"));
  }
  EXPECT_THAT(registry.Add("a", Tensor(nullptr, 3, DataType::kFloat32), {}),
              Fails(absl::StatusCode::kInvalidArgument,
                    "state \"a\": the tensor has 3 elements but a null pointer"));
  EXPECT_THAT(registry.Add("a", SaveNothing, {}, {}),
              Fails(absl::StatusCode::kInvalidArgument, "both a save and a load"));
  EXPECT_THAT(registry.Add("a", {}, LoadNothing, {}),
              Fails(absl::StatusCode::kInvalidArgument, "both a save and a load"));
  EXPECT_OK(registry.Add(std::string(256, 'a'), Tensor(), {}));
  EXPECT_OK(registry.Add("层 1", Tensor(), {}));
  EXPECT_THAT(registry.Add("层 1", SaveNothing, LoadNothing, {}),
              Fails(absl::StatusCode::kAlreadyExists, "in use"));
  EXPECT_EQ(Captured(registry).size(), 2);
}

TEST(Registry, ViewsReplicatedStateAndCopiesTheRest) {
  Model model(1);
  const Snapshot snapshot = Captured(model.registry);
  model.statistics[0] = 9;
  EXPECT_EQ(snapshot.at("weights").tensors[0].tensor.data(), model.weights.data());
  EXPECT_EQ(snapshot.at("optimizer").tensors[0].tensor.data(), model.moment.data());
  EXPECT_THAT(FloatsOf(snapshot.at("statistics").tensors[0].tensor), ElementsAre(1, 1));
}

TEST(Registry, InstallsEveryKindOfState) {
  Model donor(1);
  donor.steps = "40";
  Model joiner(2);
  joiner.moment.clear();  // State behind callbacks may change its shape.
  EXPECT_OK(joiner.registry.Install(Captured(donor.registry)));
  EXPECT_EQ(joiner.weights, donor.weights);
  EXPECT_EQ(joiner.statistics, donor.statistics);
  EXPECT_EQ(joiner.moment, donor.moment);
  EXPECT_EQ(joiner.steps, "40");
}

TEST(Registry, StateThatDoesNotFitChangesNothing) {
  Model donor(1);
  Model joiner(2);
  Floats longer(4);
  std::vector<int32_t> integers(3);
  const auto install_with = [&](const std::string& name, const State* state) {
    Snapshot snapshot = Captured(donor.registry);
    snapshot.erase(name);
    if (state != nullptr) snapshot[name] = *state;
    return joiner.registry.Install(snapshot);
  };
  State state = {.tensors = {{"", Tensor(longer)}}};
  EXPECT_THAT(install_with("weights", &state),
              Fails(kMisfit, "\"weights\" is 3 x fp32 here but 4 x fp32 on the peer"));
  state.tensors[0].tensor = Tensor(integers);
  EXPECT_THAT(install_with("weights", &state), Fails(kMisfit, "here but 3 x int32"));
  state = {};
  EXPECT_THAT(install_with("weights", &state), Fails(kMisfit, "here but saved by a callback"));
  EXPECT_THAT(install_with("extra", &state),
              Fails(kMisfit, "\"extra\" is registered on the peer but not here"));
  EXPECT_THAT(install_with("weights", nullptr),
              Fails(kMisfit, "\"weights\" is registered here but not on the peer"));
  EXPECT_THAT(joiner.weights, ElementsAre(2, 2, 2));
  EXPECT_THAT(joiner.statistics, ElementsAre(2, 2));
  EXPECT_THAT(joiner.moment, ElementsAre(2, 2));
}

TEST(Registry, ABadSaveIsAnErrorThatNamesTheState) {
  const auto capture = [](SaveState save) {
    StateRegistry registry;
    Require(registry.Add("a", std::move(save), LoadNothing, {}));
    return registry.Save(Use::kServeAll);
  };
  EXPECT_THAT(capture([] { return absl::NotFoundError("gone"); }),
              Fails(absl::StatusCode::kNotFound, "cannot save state \"a\": gone"));
  EXPECT_THAT(capture([]() -> State { throw std::runtime_error("oops"); }),
              Fails(absl::StatusCode::kUnknown, "\"a\": its callback threw: oops"));
  EXPECT_THAT(capture([]() -> State { throw 7; }), Fails(absl::StatusCode::kUnknown, "threw"));
  EXPECT_THAT(capture([] { return State{"", {{"t", Tensor(nullptr, 1, DataType::kBool)}}}; }),
              Fails(absl::StatusCode::kInvalidArgument, "\"a\": \"t\": the tensor"));
  EXPECT_THAT(capture([] { return State{std::string(kMaxMetadataBytes + 1, 'x')}; }),
              Fails(absl::StatusCode::kInvalidArgument, "\"a\": its metadata"));
}

TEST(Registry, ALoadThatThrowsIsAnError) {
  StateRegistry registry;
  ASSERT_OK(registry.Add("a", SaveNothing,
                         [](const State&) -> absl::Status { throw std::runtime_error("oops"); },
                         {}));
  EXPECT_THAT(registry.Install({{"a", {}}}),
              Fails(absl::StatusCode::kUnknown, "cannot load state \"a\": its callback threw"));
}

TEST(Registry, HashesNameWhatDiffersInReplicatedState) {
  Model a(1);
  Model b(1);
  b.statistics[0] = 9;
  EXPECT_THAT(Differences(a.registry, b.registry), ElementsAre());
  b.weights[2] = 9;
  EXPECT_THAT(Differences(a.registry, b.registry), ElementsAre("weights"));
  b.moment[1] = 9;
  b.steps = "1";
  EXPECT_THAT(Differences(a.registry, b.registry),
              ElementsAre("optimizer/moment", "optimizer (metadata)", "weights"));
}

TEST(Registry, HashesSeeTypesButNotTheOrderOfSaving) {
  Floats zero = {0};
  Floats one = {1};
  std::vector<int32_t> integer = {0};
  const auto saving = [](const std::vector<State::Entry>& tensors) {
    StateRegistry registry;
    Require(registry.Add("s", [tensors] { return State{"", tensors}; }, LoadNothing, {}));
    return registry;
  };
  const StateRegistry base = saving({{"x", Tensor(zero)}, {"y", Tensor(one)}});
  EXPECT_THAT(Differences(base, saving({{"y", Tensor(one)}, {"x", Tensor(zero)}})), ElementsAre());
  EXPECT_THAT(Differences(base, saving({{"x", Tensor(integer)}, {"y", Tensor(one)}})),
              ElementsAre("s/x"));
}

TEST(Registry, HashesFromTheBackgroundAreTheSameButProvisional) {
  Floats large(5 << 20, 1);
  large.back() = 2;
  StateRegistry registry;
  ASSERT_OK(registry.Add("large", Tensor(large), {}));
  Hashing beside(Require(registry.Save(Use::kAudit)), std::nullopt, /*beside=*/true);
  EXPECT_TRUE(beside.provisional());
  // Trainers of the first release hash a tensor in one go.
  EXPECT_EQ(Require(beside.Take()).at(0).hash,
            ChecksumOf(std::as_bytes(std::span(large)), static_cast<uint64_t>(DataType::kFloat32)));
  EXPECT_FALSE(Hashing(Require(Model(1).registry.Save(Use::kAudit)), 0, true).provisional());
}

TEST(Registry, EachElementOfAFrozenTensorIsInExactlyOneSample) {
  Floats base((1 << 20) + 7);
  StateRegistry registry;
  ASSERT_OK(registry.Add("base", Tensor(base), {.frozen = true}));
  for (const size_t changed : {size_t{0}, base.size() / 3, base.size() - 1}) {
    int noticed = 0;
    for (uint64_t sample = 5; sample < 5 + kFrozenSamples; ++sample) {
      const uint64_t before = HashesOf(registry, sample).at(0).hash;
      ++base[changed];
      noticed += HashesOf(registry, sample).at(0).hash != before ? 1 : 0;
    }
    EXPECT_EQ(noticed, 1) << changed;
  }
}

}  // namespace
}  // namespace lightship::client
