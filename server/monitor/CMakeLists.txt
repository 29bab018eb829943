lightship_library(lightship_monitor
  SOURCES event_history.cc exposition.cc history.cc job_history.cc json.cc lighthouse_metrics.cc
          monitor.cc series.cc short_names.cc
  DEPS lightship_base lightship_protocol absl::time)
