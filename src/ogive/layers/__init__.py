"""What each layer holds, validates and computes, with no array framework.

An adapter asks for a `Spec` and the parameters' starts, creates the arrays that the spec lists,
and hands them to `Spec.apply` on each call.
"""
