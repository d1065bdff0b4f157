"""Where clients run. Each runtime takes a whole cohort and yields its updates in id order."""

__all__: list[str] = []
