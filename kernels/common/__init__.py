"""What every kernel uses: launching, addressing, exact numerics and inline PTX."""
