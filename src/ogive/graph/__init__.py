"""Formulas as graphs: nodes, tracing, derivatives and programs. No array library is needed."""
