#include "server/health/standard_services.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "server/health/health.grpc.pb.h"
#include "server/health/reflection.grpc.pb.h"
#include "server/rpc/unary_method.h"

namespace lightship::server {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using grpc::health::v1::Health;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using grpc::reflection::v1alpha::ServerReflection;
using grpc::reflection::v1alpha::ServerReflectionRequest;
using grpc::reflection::v1alpha::ServerReflectionResponse;

constexpr size_t kMostReflectionStreams = 64;
constexpr size_t kMostSymbolBytes = 1024;

// Answers reflection requests from the proto files that define some services, each encoded once.
class ServiceDescriptions {
 public:
  explicit ServiceDescriptions(std::vector<std::string> services) : services_(std::move(services)) {
    for (const std::string& name : services_) {
      const auto* service = DescriptorPool::generated_pool()->FindServiceByName(name);
      INVARIANT(service != nullptr);
      Add(*service->file());
    }
  }

  // Clients ask for a file's imports themselves.
  ServerReflectionResponse Answer(const ServerReflectionRequest& request) const {
    ServerReflectionResponse response;
    *response.mutable_original_request() = request;
    if (request.has_list_services()) {
      for (const std::string& name : services_) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      return response;
    }
    std::string file = request.file_by_filename();
    if (request.has_file_containing_symbol()) {
      const FileDescriptor* found = DescriptorPool::generated_pool()->FindFileContainingSymbol(
          request.file_containing_symbol());
      if (found != nullptr) file = found->name();
    }
    if (const auto found = files_.find(file); found != files_.end()) {
      response.mutable_file_descriptor_response()->add_file_descriptor_proto(found->second);
    } else {
      response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
      response.mutable_error_response()->set_error_message("this server has no such definition");
    }
    return response;
  }

 private:
  void Add(const FileDescriptor& file) {
    const std::string name = absl::StrCat(file.name());
    if (files_.contains(name)) return;
    google::protobuf::FileDescriptorProto definition;
    file.CopyTo(&definition);
    files_[name] = definition.SerializeAsString();
    for (int i = 0; i < file.dependency_count(); ++i) Add(*file.dependency(i));
  }

  std::vector<std::string> services_;
  std::map<std::string, std::string> files_;
};

std::vector<std::string> WithHealth(std::vector<std::string> names) {
  names.emplace_back(Health::service_full_name());
  return names;
}

}  // namespace

class StandardServices::Impl {
 public:
  Impl(std::vector<std::string> names, std::function<bool()> serving)
      : names_(std::move(names)), serving_(std::move(serving)), descriptions_(WithHealth(names_)) {}

  std::vector<grpc::Service*> services() { return {&health_, &reflection_}; }
  bool drained() const { return check_->drained() && streams_.empty(); }

  void Start(EventLoop& loop) {
    queue_ = loop.queue();
    check_.emplace(
        [this](auto* context, auto* request, auto* writer, void* tag) {
          health_.RequestCheck(context, request, writer, queue_, queue_, tag);
        },
        [this](const grpc::ServerContext&, const auto& request) { return Check(request); });
    AwaitStream();
  }

 private:
  struct Stream {
    grpc::ServerContext context;
    grpc::ServerAsyncReaderWriter<ServerReflectionResponse, ServerReflectionRequest> io{&context};
    ServerReflectionRequest request;
    EventLoop::Completion on_open, on_read, on_written, on_finished;
  };

  absl::StatusOr<HealthCheckResponse> Check(const HealthCheckRequest& request) const {
    const bool whole = request.service().empty();
    if (!whole && std::ranges::count(names_, request.service()) == 0) {
      return absl::NotFoundError("this server has no such service");
    }
    HealthCheckResponse response;
    response.set_status(whole || serving_() ? HealthCheckResponse::SERVING
                                            : HealthCheckResponse::NOT_SERVING);
    return response;
  }

  void AwaitStream() {
    const auto stream = streams_.emplace(streams_.end());
    const auto finish = [stream](grpc::StatusCode code, const char* why) {
      stream->io.Finish({code, why}, &stream->on_finished);
    };
    stream->on_open = [this, stream, finish](bool ok) {
      if (!ok) return End(stream);
      const bool crowded = streams_.size() > kMostReflectionStreams;
      AwaitStream();
      if (crowded) return finish(grpc::StatusCode::RESOURCE_EXHAUSTED, "too many are open");
      stream->io.Read(&stream->request, &stream->on_read);
    };
    stream->on_read = [this, stream, finish](bool ok) {
      if (!ok) return finish(grpc::StatusCode::OK, "");
      if (stream->request.ByteSizeLong() > kMostSymbolBytes) {
        return finish(grpc::StatusCode::INVALID_ARGUMENT, "the request is too long");
      }
      stream->io.Write(descriptions_.Answer(stream->request), &stream->on_written);
    };
    stream->on_written = [stream, finish](bool ok) {
      ok ? stream->io.Read(&stream->request, &stream->on_read) : finish(grpc::StatusCode::OK, "");
    };
    stream->on_finished = [this, stream](bool) { End(stream); };
    reflection_.RequestServerReflectionInfo(&stream->context, &stream->io, queue_, queue_,
                                            &stream->on_open);
  }

  // The stream's own completion is running, so it is freed when the next one ends.
  void End(std::list<Stream>::iterator stream) {
    ended_.clear();
    ended_.splice(ended_.end(), streams_, stream);
  }

  const std::vector<std::string> names_;
  const std::function<bool()> serving_;
  const ServiceDescriptions descriptions_;
  Health::AsyncService health_;
  ServerReflection::AsyncService reflection_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  std::optional<UnaryMethod<HealthCheckRequest, HealthCheckResponse>> check_;
  std::list<Stream> streams_;
  std::list<Stream> ended_;
};

StandardServices::StandardServices(std::vector<std::string> names, std::function<bool()> serving)
    : impl_(std::make_unique<Impl>(std::move(names), std::move(serving))) {}

StandardServices::~StandardServices() = default;

std::vector<grpc::Service*> StandardServices::services() const { return impl_->services(); }
void StandardServices::Start(EventLoop& loop) { impl_->Start(loop); }
bool StandardServices::drained() const { return impl_->drained(); }

}  // namespace lightship::server
