# Runs R's bridgesampling on draws that Python wrote, and asks Python for the log density.
suppressMessages(library(bridgesampling))
given <- commandArgs(TRUE)
size <- as.integer(given[2])
chains <- as.integer(given[3])
path <- function(name) file.path(given[1], name)
read <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)
answers <- file("stdin", "r")

# The package calls this from apply(), a row at a time. One request serves all of the rows.
log_posterior <- function(point, data) {
  caller <- parent.frame()
  if (caller$i == 1) {
    writeBin(as.vector(caller$newX), path("points"))
    cat("evaluate\n")
    flush(stdout())
    readLines(answers, 1)
    values <<- read("values")
  }
  values[caller$i]
}

names <- paste0("x", seq_len(size))
draws <- matrix(read("draws"), ncol = size, byrow = TRUE, dimnames = list(NULL, names))
rows <- split(seq_len(nrow(draws)), rep(seq_len(chains), each = nrow(draws) / chains))
samples <- coda::mcmc.list(lapply(rows, function(r) coda::mcmc(draws[r, ])))
bound <- setNames(rep(Inf, size), names)
set.seed(1)
for (method in c("normal", "warp3")) {
  found <- tryCatch(
    suppressWarnings(bridge_sampler(
      samples, log_posterior, data = NULL, lb = -bound, ub = bound, method = method, silent = TRUE
    ))$logml,
    error = function(e) NA
  )
  cat("result", if (is.na(found)) "nan" else format(found, digits = 15), "\n")
}
