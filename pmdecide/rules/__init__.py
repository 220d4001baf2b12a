"""Decision rules judged before the data: risk, dominance and minimax."""
