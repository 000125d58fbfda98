"""Fill and the longest wait over 3,000 planned steps of made-up rows. Run: python -m benchmarks.fill"""

from statistics import mean

from tests.support.plans import MIXES, length, longest_wait, plan, recon, recon_then_und

if __name__ == "__main__":
    alone = {"scenes alone": {"scans": (recon(), {})}, "questions alone": {"qa": (recon_then_und(), {})}}
    for name, sources in (MIXES | alone).items():
        steps = plan(sources, 3000)
        print(f"{name:18} fill {mean(map(length, steps)) / 36864:.1%}, longest wait {longest_wait(steps)}")
