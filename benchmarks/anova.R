# anovaBF on a CSV file: CPU seconds, and the inclusion probability of each term, for several seeds.
suppressMessages(library(BayesFactor))
given <- commandArgs(trailingOnly = TRUE)
data <- read.csv(given[1], stringsAsFactors = TRUE)
formula <- as.formula(given[2])
random <- intersect("subject", all.vars(formula))
parts <- function(term) paste(sort(strsplit(term, ":")[[1]]), collapse = ":")
for (seed in seq_len(as.integer(given[3]))) {
  set.seed(seed)
  time <- system.time(
    found <- anovaBF(
      formula, data, whichRandom = if (length(random)) random,
      iterations = as.integer(given[4]), progress = FALSE
    )
  )
  table <- extractBF(found, logbf = TRUE)
  models <- lapply(strsplit(rownames(table), " + ", fixed = TRUE), function(x) sapply(x, parts))
  weights <- exp(table$bf - max(table$bf))
  weights <- weights / (sum(weights) + exp(-max(table$bf)))
  for (term in setdiff(unlist(models), random)) {
    inclusion <- sum(weights[sapply(models, function(x) term %in% x)])
    cat(seed, time[["user.self"]] + time[["sys.self"]], term, sprintf("%.8f", inclusion), "\n")
  }
}
