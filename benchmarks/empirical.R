# One line for each fit: model, tool, seconds, then the estimates in the order that Python expects.
suppressMessages({library(lme4); library(glmmTMB); library(metafor)})
arguments <- commandArgs(trailingOnly = TRUE)
clock <- function() if (arguments[2] == "cpu") sum(proc.time()[1:2]) else proc.time()[[3]]
file <- function(name) file.path(arguments[1], paste0(name, ".csv"))

report <- function(model, tool, fit, read) {
  start <- clock()
  force(fit)
  cat(model, tool, clock() - start, format(read(fit), digits = 10), "\n", sep = ",")
}

# A large model, with the time to its estimates and their standard errors. They follow its maximum.
large <- function(model, formula, family, reml) {
  data <- read.csv(file(model))
  for (g in lapply(findbars(formula), function(bar) as.character(bar[[3]]))) data[[g]] <- factor(data[[g]])
  with_errors <- function(fit) { vcov(fit); fit }
  read <- function(fit, part) {
    blocks <- part(VarCorr(fit))[sapply(findbars(formula), function(bar) as.character(bar[[3]]))]
    c(logLik(fit), part(fixef(fit)), unlist(lapply(blocks, attr, "stddev")), if (family == "gaussian") sigma(fit))
  }
  if (family == "gaussian") report(model, "lmer", with_errors(lmer(formula, data, REML = reml)), function(fit) read(fit, identity))
  else report(model, "glmmTMB", with_errors(glmmTMB(formula, data, family)), function(fit) read(fit, function(x) x$cond))
}

if (file.exists(file("jobs"))) {
  # The first fits load code, which the other side has imported before its clock starts.
  invisible(vcov(lmer(Yield ~ 1 + (1 | Batch), Dyestuff)))
  invisible(glmmTMB(Yield ~ 1 + (1 | Batch), Dyestuff))
  jobs <- read.csv(file("jobs"))
  for (i in seq_len(nrow(jobs))) with(jobs[i, ], large(model, as.formula(formula), family, as.logical(reml)))
  quit()
}

mixed <- function(model, formula, data, family = NULL, quadrature = FALSE) {
  read <- function(fixed, blocks, fit) {
    spread <- lapply(blocks, function(b) c(attr(b, "stddev"), attr(b, "correlation")[lower.tri(b)]))
    c(fixed, unlist(spread), if (is.null(family)) sigma(fit))
  }
  from_lme4 <- function(fit) read(fixef(fit), VarCorr(fit), fit)
  report(model, "lme4", if (is.null(family)) lmer(formula, data, REML = FALSE) else glmer(formula, data, family), from_lme4)
  if (quadrature) report(model, "lme4 nAGQ=25", glmer(formula, data, family, nAGQ = 25), from_lme4)
  report(model, "glmmTMB", glmmTMB(formula, data, if (is.null(family)) gaussian else family),
         function(fit) read(fixef(fit)$cond, VarCorr(fit)$cond, fit))
}

meta <- function(model, data, method) {
  report(model, "metafor", rma(data$yi, data$vi, method = method),
         function(fit) c(if (method == "ML") fit$beta, sqrt(fit$tau2)))
}

for (name in c("schools", "baseball", "bcg")) if (file.exists(file(name))) meta(name, read.csv(file(name)), "ML")
if (file.exists(file("bcg"))) meta("bcg_reml", read.csv(file("bcg")), "REML")
mixed("dyestuff", Yield ~ 1 + (1 | Batch), Dyestuff2)
mixed("sleepstudy", Reaction ~ Days + (Days | Subject), sleepstudy)
mixed("cbpp", cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial, TRUE)
if (file.exists(file("toenail")))
  mixed("toenail", y ~ terbinafine * time + (1 | patient), read.csv(file("toenail")), binomial, TRUE)
mixed("crossed", y ~ x + (1 | subject) + (1 | item), read.csv(file("crossed")), binomial)
mixed("binary_slopes", y ~ x + (x | g), read.csv(file("binary_slopes")), binomial)
mixed("four_slopes_counts", y ~ x1 + x2 + x3 + (x1 + x2 + x3 | g), read.csv(file("four_slopes_counts")), poisson)
