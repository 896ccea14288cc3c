# Which of six headlines is clicked most? Four batches, each planned from those before it.
name: headlines
goal: click
objective: best_offer
offers: [question, number, how-to, quote, warning, plain]
batches: {size: 5000, count: 4}
window: 1h
prior: {mean: 0.014, sd: 0.0033}  # optional; `leafwise prior` fits it from past tests
