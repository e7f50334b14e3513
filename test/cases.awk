# Turns a test's output, with its exit status and time limit, into the lines of an automake .trs
# file. It reads cmocka's format and that of tap.sh.

function record(result, text) {
  print ":test-result: " result " " text
  count[result]++
  cases++
  running = ""
}

function record_skip(name, reason) {
  if (reason == "") record("FAIL", name ": skipped without a reason")
  else record("SKIP", name ": " reason)
}

# cmocka lists failures and skips again at the end, when no case is running. A case's last output
# may lack its newline, so the marks can stand anywhere in a line.
sub(/^.*\[ RUN      \] /, "") { running = $0; last = ""; next }
running != "" && /\[       OK \] / { record("PASS", running); next }
running != "" && /\[  (FAILED  |ERROR   )\] [^-]/ { record("FAIL", running); next }
running != "" && /\[  SKIPPED \] / { record_skip(running, last); next }

sub(/^not ok - /, "") { record("FAIL", $0); next }
sub(/^ok - /, "") {
  mark = index($0, " # SKIP")
  if (mark) record_skip(substr($0, 1, mark - 1), substr($0, mark + 8))
  else record("PASS", $0)
  next
}

NF && !/^weft-run: / { last = $0 }

END {
  ending = status == 124 ? "no result after " limit " s" : "exit status " status
  if (running != "") record("FAIL", running ": " ending)
  else if (status == 77 && !cases) record_skip("all cases", last)
  else if (status == 124 || (status != 0 && !count["FAIL"])) record("FAIL", ending)
  else if (!cases) record("FAIL", "no case ran")

  print ":global-test-result: " (count["FAIL"] ? "FAIL" : count["PASS"] ? "PASS" : "SKIP")
  print ":recheck: " (count["FAIL"] ? "yes" : "no")
  print ":copy-in-global-log: " (count["FAIL"] ? "yes" : "no")
}
