lightship_library(lightship_protocol
  SOURCES common/capabilities.cc common/formats.cc common/leader_search.cc common/ledger.cc
          common/messages.cc common/metrics.cc common/validate.cc lighthouse/admission.cc
          lighthouse/audit.cc lighthouse/ballot.cc lighthouse/diagnosis.cc lighthouse/election.cc
          lighthouse/epoch.cc lighthouse/gathering.cc lighthouse/job.cc lighthouse/job_log.cc
          lighthouse/job_stats.cc lighthouse/leader_context.cc lighthouse/lighthouse.cc
          lighthouse/membership.cc lighthouse/planner.cc lighthouse/record.cc lighthouse/replies.cc
          lighthouse/roster.cc lighthouse/status_view.cc lighthouse/stored_key.cc
          lighthouse/watchdog.cc rank/collective_log.cc rank/leader_link.cc rank/rank.cc
          rank/rank_epoch.cc relay/relay.cc
          lighthouse/standby_list.cc
          lighthouse/pace.cc lighthouse/speeds.cc
  DEPS lightship_base lightship_proto PkgConfig::xxhash)
