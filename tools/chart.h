#pragma once

#include <string>
#include <vector>

namespace kvcache::tools {

// Lines over evenly spaced, labelled places. Values are from 0 to 1.
struct LineChart {
  struct Line {
    std::string name;
    std::vector<double> values;
  };

  std::string x_title;
  std::string y_title;
  std::vector<std::string> places;
  std::vector<Line> lines;
};

// The texts must need no escaping.
std::string ToSvg(const LineChart& chart);

}  // namespace kvcache::tools
