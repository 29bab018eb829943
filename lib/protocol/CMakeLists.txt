lightship_library(lightship_protocol
  SOURCES audit.cc ballot.cc collective_log.cc diagnosis.cc election.cc formats.cc forming.cc
          job.cc job_forming.cc job_operator.cc job_running.cc job_sessions.cc job_status.cc
          job_watch.cc ledger.cc lighthouse.cc metrics.cc rank.cc
          rank_stream.cc record.cc relay.cc roster.cc stored_key.cc validate.cc
  DEPS lightship_base lightship_proto PkgConfig::xxhash)
