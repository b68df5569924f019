"""Head motion: its size, the breathing that passes for it, and its trace in the signal."""

import numpy as np

from bids_ecgcn.core.data import Array

HEAD_RADIUS_MM = 50
# Hz. Real movements dominate below the first (Gratton et al. 2020); 36 breaths a minute is fast.
SLOWEST_BREATH, FASTEST_BREATH = 0.1, 0.6
PEAK_WIDTH, HALF_STOP_BAND = 0.04, 0.08  # Hz; a person's rate wanders during a run
SHORT_TR = 1.5  # Seconds. Slower sampling folds breathing over the real movements.
PROMINENCE = 6  # Times the median power
MIN_VOLUMES = 32


def framewise_displacement(parameters: Array) -> Array:
    """Power's, from (volume, 6) translations in mm and rotations in radians. NaN at volume 0."""
    return np.abs(np.diff(_in_mm(parameters), axis=0, prepend=np.nan)).sum(axis=1)


def breathing_rate(parameters: Array, seconds: float) -> float | None:
    """In Hz, if the TR is short and the motion spectrum has a clear peak where breathing is."""
    if seconds > SHORT_TR or len(parameters) < MIN_VOLUMES:
        return None
    frequency, prominence = _peak(parameters, seconds)
    clear = prominence > PROMINENCE and frequency > SLOWEST_BREATH + PEAK_WIDTH
    return round(frequency, 3) if clear else None


def without_breathing(parameters: Array, seconds: float) -> tuple[Array, tuple[float, float]]:
    """The parameters through a zero-phase Butterworth filter, and the band in Hz that it stops.

    The band lies around the run's own peak, so that a jerk keeps most of its size and is still
    censored. A low-pass at 0.1 Hz would leave a fifth of it at a TR of 0.8 s.
    """
    from scipy.signal import butter, sosfiltfilt

    nyquist = 0.5 / seconds
    if nyquist <= SLOWEST_BREATH + PEAK_WIDTH or len(parameters) < MIN_VOLUMES:
        return parameters, (nyquist, nyquist)
    centre = _peak(parameters, seconds)[0]
    low, high = max(centre - HALF_STOP_BAND, SLOWEST_BREATH), centre + HALF_STOP_BAND
    if high < nyquist:
        sections = butter(2, (low, high), "bandstop", fs=2 * nyquist, output="sos")
    else:
        sections, high = butter(2, low, "lowpass", fs=2 * nyquist, output="sos"), nyquist
    smooth = sosfiltfilt(sections, _filled(parameters), 0, "even", len(parameters) - 1)
    return np.where(np.isfinite(parameters), smooth, np.nan), (round(low, 3), round(high, 3))


def dvars(series: Array, used: Array) -> Array:
    """Root mean square over regions of the change from the volume before, if both are `used`."""
    values = series[:, np.isfinite(series[used]).all(axis=0)].astype(float)
    if not values.size:
        return np.full(len(series), np.nan)
    steps = np.diff(np.where(used[:, None], values, np.nan), axis=0, prepend=np.nan)
    return np.sqrt((steps**2).mean(axis=1))


def _in_mm(parameters: Array) -> Array:
    return parameters * np.repeat([1, HEAD_RADIUS_MM], 3)


def _filled(parameters: Array) -> Array:
    times, known = np.arange(len(parameters)), np.isfinite(parameters)
    columns = zip(parameters.T, known.T, strict=True)
    return np.column_stack([np.interp(times, times[at], values[at]) for values, at in columns])


def _peak(parameters: Array, seconds: float) -> tuple[float, float]:
    """The frequency with the most displacement, and its power as a multiple of the median."""
    steps = np.diff(_in_mm(_filled(parameters)), axis=0)
    limits = np.percentile(np.abs(steps), 95, axis=0)  # A few jerks would drown any rhythm.
    power = (np.abs(np.fft.rfft(steps.clip(-limits, limits), axis=0)) ** 2).sum(axis=1)
    frequencies = np.fft.rfftfreq(len(steps), seconds)
    window = np.ones(2 * int(PEAK_WIDTH / 2 / frequencies[1]) + 1)
    power = np.convolve(power, window, "same")
    fast = frequencies >= SLOWEST_BREATH
    best = np.argmax(np.where(fast & (frequencies <= FASTEST_BREATH), power, -1))
    usual = np.median(power[fast])
    return float(frequencies[best]), float(power[best] / usual) if usual > 0 else 0.0
