"""Energy-based inverse optimal control (`ebioc`): vehicle trajectory prediction."""
