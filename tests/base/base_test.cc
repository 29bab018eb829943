#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "tests/support/status_matchers.h"

namespace lightship::base {
namespace {

using namespace std::chrono_literals;
using test::Fails;
using testing::ElementsAre;

TEST(Text, TrimsAndLowersKeywords) {
  EXPECT_EQ(Trimmed(" \tTwo Words\r\n"), "Two Words");
  EXPECT_EQ(Keyword(" GLOO\n"), "gloo");
  EXPECT_EQ(Trimmed("  "), "");
}

TEST(Text, PrintableKeepsWholeCharacters) { EXPECT_EQ(Printable("a é 灯 🚢"), "a é 灯 🚢"); }

TEST(Text, PrintableEscapesControlsAndBrokenBytes) {
  EXPECT_EQ(Printable("a\nb\x1b[0m\x7f"), R"(a\x0ab\x1b[0m\x7f)");
  EXPECT_EQ(Printable(std::string(1, '\0')), R"(\x00)");
  EXPECT_EQ(Printable("\xc2\x9b"), R"(\xc2\x9b)");                  // A C1 control.
  EXPECT_EQ(Printable("\xe0\x80\xaf"), R"(\xe0\x80\xaf)");          // Overlong.
  EXPECT_EQ(Printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // A surrogate.
  EXPECT_EQ(Printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // Past Unicode's end.
  EXPECT_EQ(Printable("\xe7\x81"), R"(\xe7\x81)");                  // Cut short.
}

TEST(Text, PrintableCutsBetweenCharacters) {
  EXPECT_EQ(Printable("abcdef", 6), "abcdef");
  EXPECT_EQ(Printable("abcdefg", 6), "abc...");
  EXPECT_EQ(Printable("灯灯灯", 8), "灯...");
  EXPECT_EQ(Printable("a\n\n", 7), "a...");
}

TEST(Text, QuotedIsShortAndSafe) {
  EXPECT_EQ(Quoted("a\tb"), R"("a\x09b")");
  EXPECT_EQ(Quoted(std::string(1000, 'x')), '"' + std::string(197, 'x') + "...\"");
}

TEST(Text, ListsNameTheFirstFew) {
  EXPECT_EQ(ListOf({}), "");
  EXPECT_EQ(ListOf({"a"}), "a");
  EXPECT_EQ(ListOf({"a", "b", "c"}), "a, b and c");
  EXPECT_EQ(ListOf({"a", "b", "c", "d", "e", "f", "g", "h"}), "a, b, c, d, e, f and 2 more");
}

TEST(Text, ReadsDurationsAsPeopleTypeThem) {
  const std::vector<std::pair<std::string, Duration>> cases = {
      {"7d", 168h},          {"1.5 Days", 36h}, {"2", 2s},         {"0", 0s},
      {" 1.5 s\n", 1500ms},  {"200MS", 200ms},  {"10 min", 10min}, {"1h30m", 90min},
      {"1 hour", 1h},        {"3 Seconds", 3s}, {"5 msec", 5ms},   {"5 msecs", 5ms},
      {"1 millisecond", 1ms}};
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(ParseDuration(text).value_or(-1s), expected) << text;
  }
}

TEST(Text, RefusesWhatIsNoDuration) {
  for (const char* text : {"", "soon", "-1", "-2s", "nan", "inf", "1e30", "9000h", "5 parsecs"}) {
    EXPECT_THAT(ParseDuration(text), Fails(absl::StatusCode::kInvalidArgument, "like 500ms"))
        << text;
  }
}

TEST(Text, FormatsDurationsInTheNearestUnit) {
  EXPECT_EQ(FormatDuration(0s), "0 ms");
  EXPECT_EQ(FormatDuration(250ms), "250 ms");
  EXPECT_EQ(FormatDuration(999'900us), "1 s");
  EXPECT_EQ(FormatDuration(90s), "90 s");
  EXPECT_EQ(FormatDuration(150s), "2.5 min");
}

TEST(Text, AnnotateKeepsTheCodeAndPayloads) {
  absl::Status status = absl::NotFoundError("gone");
  status.SetPayload("key", absl::Cord("value"));
  const absl::Status annotated = Annotate(status, "reading");
  EXPECT_THAT(annotated, Fails(absl::StatusCode::kNotFound, "reading: gone"));
  EXPECT_EQ(annotated.GetPayload("key"), "value");
  EXPECT_OK(Annotate(absl::OkStatus(), "reading"));
}

class Logging : public testing::Test {
 protected:
  Logging() {
    SetLogLevel(LogLevel::kInfo);
    SetLogSink([this](LogLevel, absl::string_view line) { lines_.emplace_back(line); });
  }
  ~Logging() override {
    SetLogSink({});
    SetLogLevel(LogLevel::kInfo);
  }

  std::vector<std::string> lines_;
};

TEST_F(Logging, ReadsLevelsInAnyCase) {
  EXPECT_EQ(ParseLogLevel(" Warning\n").value(), LogLevel::kWarning);
  EXPECT_EQ(ParseLogLevel("OFF").value(), LogLevel::kOff);
  EXPECT_THAT(ParseLogLevel("loud"), Fails(absl::StatusCode::kInvalidArgument, "use debug, info"));
}

TEST_F(Logging, DropsLinesBelowTheLevel) {
  Log(LogLevel::kDebug, "hidden");
  Log(LogLevel::kInfo, "step ", 7);
  SetLogLevel(LogLevel::kOff);
  Log(LogLevel::kError, "hidden");
  EXPECT_THAT(lines_, ElementsAre("step 7"));
}

TEST_F(Logging, UsersTextCannotStartAnotherLine) {
  Log(LogLevel::kInfo, "a\nerror: forged");
  EXPECT_THAT(lines_, ElementsAre(R"(a\x0aerror: forged)"));
}

TEST_F(Logging, GoesToStandardErrorWithoutASink) {
  SetLogSink({});
  testing::internal::CaptureStderr();
  Log(LogLevel::kWarning, "braces {} and %s stay");
  FlushLog();
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::EndsWith("lightship: braces {} and %s stay\n"));
  EXPECT_TRUE(lines_.empty());
}

}  // namespace
}  // namespace lightship::base
