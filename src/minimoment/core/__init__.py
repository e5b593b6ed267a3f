"""Plain Python: who shares a v, what a rank holds, and how state is stored."""
