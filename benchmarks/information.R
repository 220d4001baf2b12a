# The partial value of information by the default method of R's voi, on draws written as CSV:
# a tensor product of cubic splines from mgcv, with four knots a side from four inputs on.
suppressMessages(library(mgcv))
arguments <- commandArgs(TRUE)
clock <- if (arguments[2] == "cpu") "user.self" else "elapsed"

for (path in list.files(arguments[1], full.names = TRUE)) {
  draws <- read.csv(path)
  inputs <- setdiff(names(draws), "gain")
  knots <- if (length(inputs) >= 4) ", k = 4" else ""
  model <- as.formula(paste0("gain ~ te(", toString(inputs), ", bs = 'cr'", knots, ")"))
  seconds <- system.time(expected <- fitted(gam(model, data = draws)))[[clock]]
  value <- mean(pmax(expected, 0)) - max(mean(expected), 0)
  cat(basename(path), value, seconds, "\n")
}
