"""Maximise a marginal likelihood, and draw the latent values. Start reading at `solution`.

The model is a `joint`. `probing` finds its `groups`, and `methods` picks a `surface` to suit them:
`laplace`, `quadrature`, or draws that are `moved` along with a `guide`. On any surface, `search`
and `maximum` find a `peak`, and `profile` follows a `ridge` from it.
"""
