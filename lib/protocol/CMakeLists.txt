lightship_library(lightship_protocol
  SOURCES common/formats.cc common/ledger.cc common/messages.cc common/metrics.cc common/validate.cc
          lighthouse/audit.cc lighthouse/ballot.cc lighthouse/diagnosis.cc lighthouse/election.cc
          lighthouse/forming.cc lighthouse/job.cc lighthouse/job_forming.cc
          lighthouse/job_operator.cc lighthouse/job_running.cc lighthouse/job_sessions.cc
          lighthouse/job_status.cc lighthouse/job_watch.cc lighthouse/lighthouse.cc
          lighthouse/roster.cc lighthouse/stored_key.cc rank/collective_log.cc rank/rank.cc
          rank/rank_stream.cc relay/relay.cc
  DEPS lightship_base lightship_proto PkgConfig::xxhash)
