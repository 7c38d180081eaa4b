"""Planning to clinical goals: stock objectives from goals, and the loop that adjusts them."""
