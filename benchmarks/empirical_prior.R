# ashr with no penalty. Arguments: a CSV of estimates and errors, the mixture, the degrees of freedom
# (0 for a normal likelihood), and where to write the posterior.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
df <- if (arguments[3] == "0") NULL else as.numeric(arguments[3])
suppressMessages(library(ashr))
invisible(ash(data$x[1:200], data$s[1:200]))
time <- system.time(fit <- ash(data$x, data$s, mixcompdist = arguments[2], df = df, prior = "uniform"))
seconds <- if (Sys.getenv("PMDECIDE_BENCHMARK_CPU") == "") time[["elapsed"]] else sum(time[1:2])
write.csv(data.frame(mean = get_pm(fit), sd = get_psd(fit)), arguments[4], row.names = FALSE)
cat(sprintf("%.6f %.3f\n", get_loglik(fit), seconds))
