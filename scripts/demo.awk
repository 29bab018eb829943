# Reads the demo's log, prints the result, and fails unless it is the promised one.

function row(label, value) { printf "%-34s%s\n", label ":", value }

function require(condition, fault) {
  if (!condition) faults = faults "demo: " fault "\n"
}

# [a] test accuracy 89.10%, weight hash 0123abcd, batches recomputed 0
$2 == "test" && $3 == "accuracy" {
  hashes[substr($1, 2, 1)] = substr($7, 1, 8)
  if (++finishers == 1 || $4 + 0 < accuracy) accuracy = $4 + 0
}
# Counted from these lines, so that a survivor that was killed later is not forgotten.
$2 == "recomputed" { ++recomputed }
/^kills:/ { kills = $2 + 0 }
/^time lost per kill:/ { lost = $0; sub(/^[^:]*: */, "", lost); sub(/ \(.*/, "", lost) }

END {
  row("test accuracy", finishers ? sprintf("%.2f%%", accuracy) : "unknown")
  for (i = 0; i < replicas; ++i) {
    name = sprintf("%c", 97 + i)
    require(name in hashes, "replica " name " did not reach the last step")
    row("weight hash of " name, name in hashes ? hashes[name] : "missing")
  }
  row("kills", kills + 0)
  row("time lost per kill", lost == "" ? "unknown" : lost)
  row("batches recomputed by survivors", recomputed + 0)

  for (name in hashes) if (!seen[hashes[name]]++) ++models
  require(models <= 1, "the replicas' weights differ")
  require(accuracy >= least_accuracy, "the accuracy is below " least_accuracy "%")
  require(kills > 0 && lost != "", "the job got over no kill")
  require(!recomputed, "survivors computed batches twice")
  fflush()
  printf "%s", faults | "cat >&2"
  exit (faults != "")
}
