lightship_library(lightship_protocol
  SOURCES common/capabilities.cc common/event_proto.cc common/formats.cc common/heal_text.cc
          common/leader_search.cc common/ledger.cc
          common/merged_report.cc common/messages.cc common/metrics.cc common/peers.cc
          common/state_sketch.cc common/validate.cc lighthouse/admission.cc
          lighthouse/audit.cc lighthouse/ballot.cc lighthouse/blame.cc lighthouse/choices.cc
          lighthouse/diagnosis.cc lighthouse/election.cc lighthouse/epoch.cc lighthouse/gathering.cc
          lighthouse/heal_meter.cc lighthouse/heal_routes.cc lighthouse/job.cc
          lighthouse/job_log.cc lighthouse/job_stats.cc lighthouse/leader_context.cc
          lighthouse/leaving.cc lighthouse/lighthouse.cc lighthouse/link_survey.cc
          lighthouse/meetings.cc lighthouse/membership.cc lighthouse/orders.cc lighthouse/pace.cc
          lighthouse/planner.cc lighthouse/quorums.cc lighthouse/recent_events.cc lighthouse/record.cc
          lighthouse/replies.cc lighthouse/reputation.cc lighthouse/retries.cc lighthouse/roster.cc
          lighthouse/speeds.cc lighthouse/standby_list.cc lighthouse/status_view.cc
          lighthouse/stored_form.cc lighthouse/stored_key.cc lighthouse/watchdog.cc
          rank/collective_log.cc rank/leader_link.cc rank/rank.cc rank/rank_epoch.cc
          rank/state_hashes.cc relay/relay.cc
  DEPS lightship_base lightship_proto absl::flat_hash_map absl::time PkgConfig::xxhash)
