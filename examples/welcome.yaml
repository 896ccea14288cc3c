# Which welcome offer suits which visitor?
name: welcome
goal: signup
offers:
  - {name: discount, value: 18, payload: {headline: 10% off your first order}}
  - {name: free-shipping, value: 21}
  - {name: plain, value: 25}
cost: 0.01
covariates:
  - {name: device, levels: [phone, desktop]}
  - {name: visits, type: number}
batches: {size: 5000, count: 6}
window: 30m
